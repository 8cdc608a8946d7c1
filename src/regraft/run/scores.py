"""ROOT/.regraft/scores-v1: each graft's scores, and whether it passed the quality gate."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError, model_validator

from regraft.checkpoints.layouts.model_files import LOG_FILE
from regraft.checkpoints.layouts.places import graft_of
from regraft.core.keys import literal_key
from regraft.core.storage import replace_file
from regraft.graft.manifest import Manifest
from regraft.run import migrate
from regraft.run.ranking import Contender, Criteria, Place, rank

BEST = "best"
TUNED = "tuned"  # The name of the tuned model, and of its folder under ROOT.
WITH_PASSAGE, WITH_RETRIEVAL = "instruct+passage", "instruct+retrieval"  # References for `knowledge` alone.
MARKING = 2  # The version of the rules that mark replies. Raise it when the same replies would get other scores.


class Measure(BaseModel):
    """A metric's value, with its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


class Sample(BaseModel):
    """A prompt, the model's reply, and whether the reply passed."""

    prompt: str
    reply: str
    passed: bool


class Answer(Sample):
    """A model's reply to a question of the `knowledge` metric.

    For a question that the documents do not cover, `expected` is empty, and `source` says what kind it is.
    """

    declined: bool = False  # True if the reply says that the model cannot tell.
    expected: str = ""
    source: str = ""
    passage: str = ""


class Measurements(BaseModel):
    metrics: dict[str, Measure] = {}
    samples: list[Sample] = []
    answers: list[Answer] = []
    open_book_answers: list[Answer] = []  # The same questions, asked with the passages that a search finds.
    questions: str = ""  # How many there are, who wrote them, and which were dropped.


class Scores(Measurements):
    """What is stored for one model: its measurements, and whether it passed the quality gate."""

    model: str = ""  # A key of the weights that were scored.
    measured_with: str = ""  # A key of the tests.
    marking: int = 1  # The value of MARKING when its replies were marked.
    dtype: str = ""  # The dtype that the model computed in. The first release did not store it.
    judged_with: str = ""  # A key of the tests and the gate. Empty while the verdict is still to come.
    gate_failures: list[str] = []
    best_by: str | None = None  # The user's `evaluate.best_by`.
    instruct: dict[str, float] | None = None  # The instruct model's values, against which it was judged.
    movement: dict[str, dict[str, float]] = {}  # How far the weights moved: by cause, and then by layer.
    criteria: Criteria | None = Field(None, exclude=True)  # For a tuned model: the criteria of its search.

    @model_validator(mode="before")
    @classmethod
    def _from_earlier_releases(cls, stored: Any) -> Any:
        return migrate.scores(stored)


def values_of(metrics: Mapping[str, Measure]) -> dict[str, float]:
    return {name: measure.value for name, measure in metrics.items()}


def content_key(manifest: Manifest) -> str:
    """Returns a key of a graft's files, which is the same whenever and wherever those files were written."""
    files = sorted((name, record.hash) for name, record in manifest.files.items() if name != LOG_FILE)
    return literal_key(files)


def read_scores(root: Path, name: str) -> Scores | None:
    try:
        scores = Scores.model_validate_json(_path(root, name).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValidationError:  # A damaged verdict is no verdict.
        return Scores()
    if scores.judged_with and scores.instruct is None:  # Earlier releases kept these only in the reference's file.
        reference = read_scores(root, reference_name("instruct"))
        if reference and reference.measured_with == scores.measured_with:
            scores.instruct = values_of(reference.metrics)
    return scores


def scored_in(root: Path) -> str | None:
    """Returns the dtype that a run's scores were computed in. Scores that name none were computed in float32."""
    names = (path.stem for path in _path(root, "").parent.glob("*.json"))
    dtype = None
    for scores in (each for name in names if (each := read_scores(root, name)) and each.metrics):
        if scores.dtype:
            return scores.dtype
        dtype = "float32"
    return dtype


def write_scores(root: Path, name: str, scores: Scores) -> None:
    replace_file(_path(root, name), scores.model_dump_json(indent=1).encode())


def expect_scores(root: Path, name: str) -> None:
    """Stores empty scores for a model that has none, so that every command knows that it awaits the quality gate."""
    if read_scores(root, name) is None:
        write_scores(root, name, Scores())


def withdraw_verdict(root: Path, name: str) -> None:
    """Makes a model await the quality gate again. Its measurements stay until new ones replace them."""
    if scores := read_scores(root, name):
        write_scores(root, name, scores.model_copy(update={"judged_with": ""}))


def forget_scores(root: Path, name: str) -> None:
    _path(root, name).unlink(missing_ok=True)
    if linked_best(root) == name:
        (root / BEST).unlink()


def score_files(root: Path, name: str) -> list[Path]:
    """Returns the score files of a model, and of the reference models such as the base and the instruct model."""
    return [_path(root, name), *_path(root, name).parent.glob(f"{reference_name('*')}.json")]


def graft_path(root: Path, name: str) -> Path:
    return root / TUNED if name == TUNED else graft_of(root, name)


def reference_name(role: str) -> str:
    return f"reference-{role}"


def references_of(root: Path) -> dict[str, Scores]:
    """Returns the stored scores of the reference models, such as the base and the instruct model, by role.

    Two more references are the instruct model with passages of the documents in its prompt. Their scores are left out
    if they are from other tests than the base and instruct models' scores.
    """
    roles = ("base", "instruct", WITH_PASSAGE, WITH_RETRIEVAL)
    found = {role: scores for role in roles if (scores := read_scores(root, reference_name(role)))}
    current = {found[role].measured_with for role in roles[:2] if role in found}
    return {role: scores for role, scores in found.items() if scores.measured_with in current}


def criteria_of(all_scores: Mapping[str, Scores]) -> Criteria:
    """Returns the criteria by which a run's models are ranked, given the scores of them all.

    If the run has a tuned model, every model is ranked by the criteria that the tuning search used. Otherwise the
    defaults apply. In both cases, the user's `evaluate.best_by` chooses the metric if it is set.
    """
    best_by = next((scores.best_by for scores in reversed([*all_scores.values()])), None)
    if searched := next((scores.criteria for scores in all_scores.values() if scores.criteria), None):
        return searched.model_copy(update={"metric": best_by or searched.metric})
    return Criteria(metric=best_by, keep=0, keep_gain=0) if best_by else Criteria()


def ranked_by(all_scores: Mapping[str, Scores]) -> str | None:
    """Returns the metric that ranks a run's models. None if nothing measures what they learned."""
    competing = _competing(all_scores)
    return criteria_of(competing).metric_among([*competing.values()][-1].metrics) if competing else None


def ranking_of(all_scores: Mapping[str, Scores]) -> list[Place[str]]:
    """Ranks a run's models. `all_scores` are oldest first, and the tuned model's are last."""
    competing = _competing(all_scores)
    contenders = {
        name: Contender(
            values_of(scores.metrics),
            scores.gate_failures,
            # A tuned model may have less of the residual. If it is of no use, it is no reason to refuse the others.
            has_less_residual=name == TUNED and bool(scores.gate_failures),
            wins_near_ties=name == TUNED,
        )
        for name, scores in competing.items()
    }
    instruct = next((scores.instruct for scores in reversed(competing.values()) if scores.instruct), {})
    return rank(contenders, instruct, criteria_of(competing))


def best_of(all_scores: Mapping[str, Scores]) -> str | None:
    """Returns the name of a run's best model, or None if none is good enough to be called so."""
    return next((place.name for place in ranking_of(all_scores) if not place.objections), None)


def why_none_is_best(all_scores: Mapping[str, Scores]) -> str | None:
    """Explains why no model of the run is good enough to be called best, or returns None if one is.

    It gives the objections to the highest-ranked model, and to the model that chats best.
    """
    places = ranking_of(all_scores)
    if not places or not places[0].objections:
        return None
    shown = {
        shown_place.name: shown_place.objections
        for shown_place in (places[0], max(places, key=lambda place: place.kept))
    }
    return ". ".join(f"{name}: {'; '.join(objections)}" for name, objections in shown.items())


def _competing(all_scores: Mapping[str, Scores]) -> dict[str, Scores]:
    """Returns the scores of those models of a run that can be ranked against each other.

    `regraft tune` may be given other tests than the grafts were scored on. The grafts then drop out, since the search
    has already compared its best blend with the newest and the best checkpoint on the newer tests.
    """
    if (tuned := all_scores.get(TUNED)) is None:
        return dict(all_scores)
    alike = {name: scores for name, scores in all_scores.items() if scores.measured_with == tuned.measured_with}
    others = {name: scores for name, scores in all_scores.items() if name != TUNED}
    return others if tuned.gate_failures and others and len(alike) == 1 else alike


def linked_best(root: Path) -> str | None:
    """Returns the name of the model that ROOT/best leads to, if regraft made that link."""
    target = (root / BEST).readlink() if (root / BEST).is_symlink() else Path()
    return target.parts[0] if target.parts and root / target == graft_path(root, target.parts[0]) else None


def has_users_best(root: Path) -> bool:
    """True if ROOT/best is the user's own file, folder or link. regraft leaves that alone."""
    return os.path.lexists(root / BEST) and linked_best(root) is None


def link_best(root: Path, name: str | None) -> None:
    link, draft = root / BEST, root / f".{BEST}.{os.getpid()}"
    if has_users_best(root):
        return
    if name is None:
        link.unlink(missing_ok=True)
        return
    with suppress(PermissionError):  # Not every file system has symlinks.
        draft.symlink_to(graft_path(root, name).relative_to(root))
        draft.replace(link)


def _path(root: Path, name: str) -> Path:
    return root / ".regraft" / "scores-v1" / f"{name}.json"

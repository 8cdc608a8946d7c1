"""ROOT/.regraft/scores-v1: each graft's scores, and the gate's verdict on it."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from regraft.graft.manifest import Manifest
from regraft.keys import literal_key
from regraft.layouts.model_files import LOG_FILE
from regraft.layouts.places import graft_of
from regraft.storage import replace_file

BEST = "best"
TUNED = "tuned"  # The folder of the search's winner, and its name among the checkpoints'.
WITH_PASSAGE, WITH_RETRIEVAL = "instruct+passage", "instruct+retrieval"  # References that have only `knowledge`.


class Measure(BaseModel):
    """With its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


class Sample(BaseModel):
    prompt: str
    reply: str
    passed: bool


class Answer(Sample):
    """To a question of `knowledge`. These three are empty if the documents hold no answer."""

    expected: str = ""
    source: str = ""
    passage: str = ""


class Measurements(BaseModel):
    metrics: dict[str, Measure] = {}
    samples: list[Sample] = []
    answers: list[Answer] = []
    questions: str = ""  # How many there are, who wrote them, and which were dropped.


class Scores(Measurements):
    model: str = ""  # Identifies what was scored.
    measured_with: str = ""
    dtype: str = ""  # That the model computed in. The first release did not say.
    judged_with: str = ""
    gate_failures: list[str] = []
    ranked_by: str = ""
    movement: dict[str, dict[str, float]] = {}  # By cause, and then by layer.


def higher_is_better(metric: str) -> bool:
    return not metric.endswith(("loss", "perplexity", "bits_per_byte", "made_up"))


def content_key(manifest: Manifest) -> str:
    files = sorted((name, record.hash) for name, record in manifest.files.items() if name != LOG_FILE)
    return literal_key(files)


def read_scores(root: Path, name: str) -> Scores | None:
    try:
        return Scores.model_validate_json(_path(root, name).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValidationError:  # A damaged verdict is no verdict.
        return Scores()


def scored_in(root: Path) -> str | None:
    """The dtype of the scores that are there. Where they do not say, that of the CPU."""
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
    """From here on, any command knows that a verdict is still to come."""
    if read_scores(root, name) is None:
        write_scores(root, name, Scores())


def forget_scores(root: Path, name: str) -> None:
    _path(root, name).unlink(missing_ok=True)
    if linked_best(root) == name:
        (root / BEST).unlink()


def graft_path(root: Path, name: str) -> Path:
    return root / TUNED if name == TUNED else graft_of(root, name)


def reference_name(role: str) -> str:
    return f"reference-{role}"


def references_of(root: Path) -> dict[str, Scores]:
    roles = ("base", "instruct", WITH_PASSAGE, WITH_RETRIEVAL)
    found = {role: scores for role in roles if (scores := read_scores(root, reference_name(role)))}
    current = {found[role].measured_with for role in roles[:2] if role in found}
    return {role: scores for role, scores in found.items() if scores.measured_with in current}


def best_of(all_scores: Mapping[str, Scores]) -> str | None:
    """Of those that passed the gate, the tuned model first. `all_scores` are oldest first; the later wins a tie."""
    if TUNED in all_scores and not all_scores[TUNED].gate_failures:
        return TUNED
    all_scores = {name: scores for name, scores in all_scores.items() if name != TUNED}
    metric = next((scores.ranked_by for scores in reversed(list(all_scores.values()))), "")
    sign = 1 if higher_is_better(metric) else -1
    passed = [name for name, scores in all_scores.items() if not scores.gate_failures and metric in scores.metrics]
    return max(reversed(passed), key=lambda name: sign * all_scores[name].metrics[metric].value, default=None)


def linked_best(root: Path) -> str | None:
    """The name of the model that our link leads to."""
    target = (root / BEST).readlink() if (root / BEST).is_symlink() else Path()
    return target.parts[0] if target.parts and root / target == graft_path(root, target.parts[0]) else None


def has_users_best(root: Path) -> bool:
    """A `best` that is not our link stays as it is."""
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

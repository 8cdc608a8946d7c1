"""ROOT/.regraft/tune-v1: what the last search for a blend found, and the scores of every trial."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError, model_validator

from regraft.core.storage import replace_file
from regraft.run import migrate
from regraft.run.ranking import LEARNED, Contender, Criteria, Place, rank, shows_no_gain, why_no_chat
from regraft.run.scores import Measure, values_of

WINNER, PLAIN = "winner", "plain graft"

Metrics = dict[str, Measure]
Stored = TypeVar("Stored", bound=BaseModel)


class Mix(NamedTuple):
    """One blend that a search can try: the checkpoints to average, and the two scales."""

    checkpoints: tuple[str, ...]  # Newest first.
    domain_scale: float
    scale: float

    @property
    def source(self) -> str:
        newest, *others = self.checkpoints
        return f"the mean of {1 + len(others)}, from {others[-1]} to {newest}" if others else newest

    def __str__(self) -> str:
        return f"{self.source}, domain scale {self.domain_scale:g}, scale {self.scale:g}"


class Measured(BaseModel):
    metrics: Metrics
    seconds: float


class Trial(Measured):
    """One blend that the tuning search tried, with its scores on the half of the tests that is used for choosing."""

    mix: Mix
    kept: float  # The least share of the instruct model's value, among the metrics that are to be kept.
    gate_failures: list[str]
    is_dropped: bool = False  # Its first scores showed that it could not win, so the others were not measured.


class Tuning(BaseModel):
    """The result of a tuning search: every blend that it tried, and which of them is the best."""

    settings: str  # The key of what was asked for.
    model: str  # The content key of what was written.
    considered: dict[str, str]  # The fingerprint of each checkpoint that was searched.
    criteria: Criteria
    is_lenient: bool = False  # The gate passes every model, so the winner is compared only with the other trials.
    instruct: Metrics  # The instruct model's scores on the selection half.
    trials: list[Trial]  # The plain graft is the first.
    winner: int
    reported: dict[str, Metrics]  # On the reporting half: WINNER, PLAIN and `instruct`.
    verdict: str
    warnings: list[str]

    @model_validator(mode="before")
    @classmethod
    def _from_earlier_releases(cls, stored: Any) -> Any:
        return migrate.tuning(stored)

    @property
    def metric(self) -> str:
        metric = self.criteria.metric_among(self.instruct)
        assert metric
        return metric

    @property
    def final_criteria(self) -> Criteria:
        """The criteria by which the search's best blend and the run's plain grafts are ranked together.

        If that blend learned nothing on either half of the tests, a model must beat the instruct model to be the best.
        """
        metric = self.metric
        halves = ((self.trials[self.winner].metrics, self.instruct), (self.reported[WINNER], self.reported["instruct"]))
        found_none = all(shows_no_gain(metric, values_of(ours), values_of(theirs)) for ours, theirs in halves)
        wants_gain = metric in LEARNED and self.criteria.keep_gain > 0 and not self.is_lenient
        return self.criteria.model_copy(update={"must_gain": wants_gain and found_none})

    @property
    def objections(self) -> list[str]:
        """The reasons why the best blend of the search cannot be the run's best model, apart from the quality gate.

        They are judged on the mean of both halves of the tests.
        """
        criteria, selection = self.final_criteria, {WINNER: self.trials[self.winner], PLAIN: self.trials[0]}
        whole = {name: _mean(trial.metrics, self.reported[name]) for name, trial in selection.items()}
        instruct = _mean(self.instruct, self.reported["instruct"])
        chat_flaws = why_no_chat(whole[WINNER], instruct, criteria)
        others = (why_no_chat(values_of(trial.metrics), values_of(self.instruct), criteria) for trial in self.trials)
        if chat_flaws and not (self.is_lenient and all(others)):
            return chat_flaws
        places = rank({name: Contender(values) for name, values in whole.items()}, instruct, criteria)
        return next(place.objections for place in places if place.name == WINNER)

    def trial_rows(self) -> list[dict[str, str]]:
        return [
            {
                "trial": f"{number + 1}, the winner" if number == self.winner else str(number + 1),
                "checkpoints": trial.mix.source,
                "domain scale": f"{trial.mix.domain_scale:g}",
                "scale": f"{trial.mix.scale:g}",
                **dict.fromkeys(self.trials[0].metrics, ""),
                **{name: f"{measure.value:.3f}" for name, measure in trial.metrics.items()},
                "keeps": "not asked: it cannot win" if trial.is_dropped else f"{trial.kept:.0%}",
                "gate": "; ".join(trial.gate_failures) or ("" if trial.is_dropped else "passed"),
            }
            for number, trial in enumerate(self.trials)
        ]

    def reported_rows(self) -> list[dict[str, str]]:
        return [
            {"model": name, **{metric: str(metrics.get(metric, "")) for metric in self.reported[WINNER]}}
            for name, metrics in self.reported.items()
        ]


def rank_trials(trials: Sequence[Trial], instruct: Metrics, criteria: Criteria) -> list[Place[Mix]]:
    """Ranks the blends that the tuning search tried, best first. `trials[0]` must be the plain graft.

    With few questions, trials often tie. The trial whose domain scale is nearest the plain graft's then wins.
    """
    plain = trials[0].mix
    preferred_first = sorted(trials, key=lambda trial: abs(trial.mix.domain_scale - plain.domain_scale))
    contenders = {
        trial.mix: Contender(values_of(trial.metrics), trial.gate_failures, trial.mix.scale < plain.scale)
        for trial in reversed(preferred_first)
    }
    return rank(contenders, values_of(instruct), criteria)


def _mean(first: Metrics, second: Metrics) -> dict[str, float]:
    return {name: (measure.value + second.get(name, measure).value) / 2 for name, measure in first.items()}


def result_file(root: Path) -> Path:
    return _path(root, "result")


def read_tuning(root: Path) -> Tuning | None:
    return _read(result_file(root), Tuning)


def write_tuning(root: Path, tuning: Tuning) -> None:
    replace_file(result_file(root), tuning.model_dump_json(indent=1).encode())


def read_trial(root: Path, key: str) -> Measured | None:
    return _read(_path(root, f"trials/{key}"), Measured)


def write_trial(root: Path, key: str, measured: Measured) -> None:
    replace_file(_path(root, f"trials/{key}"), measured.model_dump_json(indent=1).encode())


def _read(path: Path, kind: type[Stored]) -> Stored | None:
    """Reads a stored trial or search result.

    Returns None if the file is missing or damaged, so that it is computed again.
    """
    try:
        return kind.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return None


def _path(root: Path, name: str) -> Path:
    return root / ".regraft" / "tune-v1" / f"{name}.json"

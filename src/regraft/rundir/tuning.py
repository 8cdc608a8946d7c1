"""ROOT/.regraft/tune-v1: what the last search for a blend found, and the scores of every trial."""

from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from regraft.rundir.scores import Measure
from regraft.storage import replace_file

WINNER, PLAIN = "winner", "plain graft"

Metrics = dict[str, Measure]
Stored = TypeVar("Stored", bound=BaseModel)


class Mix(NamedTuple):
    """One point of the search."""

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
    """On the selection half."""

    mix: Mix
    kept: float  # The least share of the instruct model's value, among the metrics that are to be kept.
    gate_failures: list[str]


class Tuning(BaseModel):
    settings: str  # The key of what was asked for.
    model: str  # The content key of what was written.
    considered: dict[str, str]  # Each checkpoint's fingerprint.
    metric: str
    keep: float
    instruct: Metrics  # On the selection half.
    trials: list[Trial]  # The plain graft is the first.
    winner: int
    reported: dict[str, Metrics]  # On the reporting half: WINNER, PLAIN and `instruct`.
    verdict: str
    warnings: list[str]

    def trial_rows(self) -> list[dict[str, str]]:
        return [
            {
                "trial": f"{number + 1}, the winner" if number == self.winner else str(number + 1),
                "checkpoints": trial.mix.source,
                "domain scale": f"{trial.mix.domain_scale:g}",
                "scale": f"{trial.mix.scale:g}",
                **{name: f"{measure.value:.3f}" for name, measure in trial.metrics.items()},
                "keeps": f"{trial.kept:.0%}",
                "gate": "; ".join(trial.gate_failures) or "passed",
            }
            for number, trial in enumerate(self.trials)
        ]

    def reported_rows(self) -> list[dict[str, str]]:
        return [
            {"model": name, **{metric: str(metrics.get(metric, "")) for metric in self.reported[WINNER]}}
            for name, metrics in self.reported.items()
        ]


def read_tuning(root: Path) -> Tuning | None:
    return _read(_path(root, "result"), Tuning)


def write_tuning(root: Path, tuning: Tuning) -> None:
    replace_file(_path(root, "result"), tuning.model_dump_json(indent=1).encode())


def read_trial(root: Path, key: str) -> Measured | None:
    return _read(_path(root, f"trials/{key}"), Measured)


def write_trial(root: Path, key: str, measured: Measured) -> None:
    replace_file(_path(root, f"trials/{key}"), measured.model_dump_json(indent=1).encode())


def _read(path: Path, kind: type[Stored]) -> Stored | None:
    """What is damaged is worked out again."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return None


def _path(root: Path, name: str) -> Path:
    return root / ".regraft" / "tune-v1" / f"{name}.json"

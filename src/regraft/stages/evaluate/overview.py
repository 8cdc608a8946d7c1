"""What the report shows, gathered from a run's folder."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from regraft.checkpoints.layouts.discovery import newest_complete
from regraft.run.scan import CheckpointStatus, scores_by_name
from regraft.run.scores import TUNED, Measure, Measurements, Scores, best_of, ranked_by, references_of, why_none_is_best
from regraft.run.tuned import TunedStatus
from regraft.run.tuning import Tuning


@dataclass(frozen=True)
class Overview:
    root: Path
    statuses: list[CheckpointStatus]
    all_scores: dict[str, Scores]  # Of the grafts, oldest first.
    references: dict[str, Scores]
    best: str | None
    training_loss: dict[int, float]
    tuning: Tuning | None = None

    @property
    def shown(self) -> CheckpointStatus | None:
        """The one that gets the detailed plots: the best, or else the newest that has scores."""
        name = self.best or next(reversed(self.all_scores), None)
        return next((status for status in self.statuses if status.name == name), None)

    @property
    def shown_plain(self) -> CheckpointStatus | None:
        """The same among the checkpoints' own grafts."""
        plain = {name: scores for name, scores in self.all_scores.items() if name != TUNED}
        return replace(self, all_scores=plain, best=best_of(plain)).shown

    @property
    def ranked_by(self) -> str | None:
        return ranked_by(self.all_scores)

    @property
    def why_none_is_best(self) -> str | None:
        return why_none_is_best(self.all_scores)

    def table(self) -> list[dict[str, str]]:
        rows = [
            {"model": role, "state": "reference", "scale": "", **cells(scores)}
            for role, scores in self.references.items()
        ]
        for status in self.statuses:
            row = {"model": status.name, "state": self._state(status), "scale": _scales(status)}
            rows.append(row | cells(status.scores or Measurements()) | {"gate": _verdict(status)})
            for kind, scores in status.export.scores.items() if status.export else ():
                row = {"model": f"{status.name} as {kind}", "state": "GGUF", "gate": "; ".join(scores.gate_failures)}
                rows.append(row | cells(scores))
        columns = list(dict.fromkeys(key for row in rows for key in row))
        return [{key: row.get(key, "") for key in columns} for row in rows]

    def _state(self, status: CheckpointStatus) -> str:
        parts = [status.label, "best"] if status.name == self.best else [status.label]
        keys = {scores.measured_with for scores in self.references.values()}
        if status.scores and keys and status.scores.measured_with not in keys:
            parts.append("scored with other settings")
        return ", ".join(parts)


def overview_of(root: Path, statuses: list[CheckpointStatus]) -> Overview:
    all_scores, newest = scores_by_name(statuses), newest_complete([status.checkpoint for status in statuses])
    own = {status.checkpoint.step or 0: status.checkpoint.own_score("train_loss") for status in statuses}
    loss = (newest.scores("loss") if newest else {}) or {step: each for step, each in own.items() if each is not None}
    tuning = next((status.tuning for status in statuses if isinstance(status, TunedStatus)), None)
    return Overview(root, statuses, all_scores, references_of(root), best_of(all_scores), loss, tuning)


def cells(scores: Measurements) -> dict[str, str]:
    return {name: measure_text(name, measure) for name, measure in scores.metrics.items()}


def measure_text(name: str, measure: Measure) -> str:
    return str(measure) + (f", perplexity {math.exp(min(measure.value, 99)):.1f}" if name.endswith("_loss") else "")


def _scales(status: CheckpointStatus) -> str:
    if status.manifest is None:
        return ""
    options = status.manifest.options
    return f"{options.scale:g}" + (f", domain {options.domain_scale:g}" if options.domain_scale != 1 else "")


def _verdict(status: CheckpointStatus) -> str:
    if status.scores is None:
        return "to come" if status.awaits_scores else ""
    return "; ".join(status.scores.gate_failures) or "passed"

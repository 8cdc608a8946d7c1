"""What the report shows, gathered from a run's folder."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from regraft.checkpoints.layouts.discovery import newest_complete
from regraft.run.model import Model, TunedModel, checkpoints_among, scores_by_name
from regraft.run.scores import TUNED, Measure, Measurements, Scores, best_of, ranked_by, references_of, why_none_is_best
from regraft.run.tuning import Tuning
from regraft.stages.evaluate.advice import advice


@dataclass(frozen=True)
class Overview:
    root: Path
    models: list[Model]
    all_scores: dict[str, Scores]  # Of the grafts, oldest first.
    references: dict[str, Scores]
    best: str | None
    training_loss: dict[int, float]
    tuning: Tuning | None = None

    @property
    def shown(self) -> Model | None:
        """The model that gets the detailed plots: the best, or else the newest that has scores."""
        name = self.best or next(reversed(self.all_scores), None)
        return next((model for model in self.models if model.name == name), None)

    @property
    def shown_plain(self) -> Model | None:
        """The graft that would get the report's detailed plots if the run had no tuned model."""
        plain = {name: scores for name, scores in self.all_scores.items() if name != TUNED}
        return replace(self, all_scores=plain, best=best_of(plain)).shown

    @property
    def advice(self) -> list[str]:
        return advice(self.best, self.all_scores[self.best], self.references) if self.best else []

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
        for model in self.models:
            labels = [model.label, "best"] if model.name == self.best else [model.label]
            row = {"model": model.name, "state": self._state(labels, model.scores), "scale": _scales(model)}
            rows.append(row | cells(model.scores or Measurements()) | {"gate": _verdict(model)})
            for kind, scores in model.variants.scores.items() if model.variants else ():
                state = self._state(["GGUF"], scores)
                row = {"model": f"{model.name} as {kind}", "state": state, "gate": "; ".join(scores.gate_failures)}
                rows.append(row | cells(scores))
        columns = list(dict.fromkeys(key for row in rows for key in row))
        return [{key: row.get(key, "") for key in columns} for row in rows]

    def _state(self, labels: list[str], scores: Scores | None) -> str:
        keys = {reference.measured_with for reference in self.references.values()}
        if scores and keys and scores.measured_with not in keys:
            labels = [*labels, "scored with other settings or by an earlier release"]
        return ", ".join(labels)


def overview_of(root: Path, models: list[Model]) -> Overview:
    checkpoints = [model.checkpoint for model in checkpoints_among(models)]
    all_scores, newest = scores_by_name(models), newest_complete(checkpoints)
    own = {checkpoint.step or 0: checkpoint.own_score("train_loss") for checkpoint in checkpoints}
    loss = (newest.scores("loss") if newest else {}) or {
        step: value for step, value in own.items() if value is not None
    }
    tuning = next((model.tuning for model in models if isinstance(model, TunedModel)), None)
    return Overview(root, models, all_scores, references_of(root), best_of(all_scores), loss, tuning)


def cells(scores: Measurements) -> dict[str, str]:
    """Returns each metric's value and interval as text."""
    return {name: measure_text(name, measure) for name, measure in scores.metrics.items()}


def scores_text(scores: Measurements) -> str:
    return "; ".join(f"{metric}: {text}" for metric, text in cells(scores).items())


def measure_text(name: str, measure: Measure) -> str:
    return str(measure) + (f", perplexity {math.exp(min(measure.value, 99)):.1f}" if name.endswith("_loss") else "")


def _scales(model: Model) -> str:
    if model.manifest is None:
        return ""
    options = model.manifest.options
    return f"{options.scale:g}" + (f", domain {options.domain_scale:g}" if options.domain_scale != 1 else "")


def _verdict(model: Model) -> str:
    if model.scores is None:
        return "to come" if model.awaits_scores else ""
    return "; ".join(model.scores.gate_failures) or "passed"

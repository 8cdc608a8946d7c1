"""What the report shows, gathered from a run's folder."""

import math
from dataclasses import dataclass
from pathlib import Path

from regraft.checkpoints.discovery import newest_complete
from regraft.root.scores import Measure, Scorecard, Scores, best_of, references_of
from regraft.root.survey import Entry, cards_of


@dataclass(frozen=True)
class Overview:
    root: Path
    entries: list[Entry]
    cards: dict[str, Scorecard]  # Of the grafts, oldest first.
    references: dict[str, Scorecard]
    best: str | None
    training_loss: dict[int, float]

    @property
    def shown(self) -> Entry | None:
        """The one that gets the detailed plots: the best, or else the newest that has scores."""
        name = self.best or next(reversed(self.cards), None)
        return next((entry for entry in self.entries if entry.name == name), None)

    def table(self) -> list[dict[str, str]]:
        rows = [
            {"model": role, "state": "reference", "scale": "", **cells(card)} for role, card in self.references.items()
        ]
        for entry in self.entries:
            scale = f"{entry.manifest.options.scale:g}" if entry.manifest else ""
            row = {"model": entry.name, "state": entry.label + ", best" * (entry.name == self.best), "scale": scale}
            rows.append(row | cells(entry.card or Scores()) | {"gate": _verdict(entry)})
        columns = list(dict.fromkeys(key for row in rows for key in row))
        return [{key: row.get(key, "") for key in columns} for row in rows]


def overview_of(root: Path, entries: list[Entry]) -> Overview:
    cards, newest = cards_of(entries), newest_complete([entry.checkpoint for entry in entries])
    own = {entry.checkpoint.step or 0: entry.checkpoint.own_score("train_loss") for entry in entries}
    loss = (newest.scores("loss") if newest else {}) or {step: each for step, each in own.items() if each is not None}
    return Overview(root, entries, cards, references_of(root), best_of(cards), loss)


def cells(scores: Scores) -> dict[str, str]:
    return {name: measure_text(name, measure) for name, measure in scores.metrics.items()}


def measure_text(name: str, measure: Measure) -> str:
    return str(measure) + (f", perplexity {math.exp(min(measure.value, 99)):.1f}" if name.endswith("_loss") else "")


def _verdict(entry: Entry) -> str:
    if entry.card is None:
        return "to come" if entry.awaits_scores else ""
    return "; ".join(entry.card.gate_failures) or "passed"

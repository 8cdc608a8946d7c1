"""What a clean-up would do now: the facts, the invariants and the policy, put together. Deletes nothing."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from regraft.graft.precision import SMALL_SHARE
from regraft.retention.policy import Decision, plan_cleanup
from regraft.retention.records import records_of
from regraft.retention.settings import RetentionSettings
from regraft.retention.surroundings import Surroundings, read_surroundings
from regraft.root.scores import higher_is_better
from regraft.root.survey import Entry, cards_of
from regraft.root.wanted import Wanted
from regraft.storage import tree_bytes

FP32_GOES = (
    "fp32 precision goes with clean-up: the undo record gives such weights back rounded to bf16. "
    "`retention.undo: exact` keeps every bit, at about half of their size"
)


@dataclass(frozen=True)
class CleanupPlan:
    items: list[tuple[Entry, Decision]]
    around: Surroundings

    @property
    def deletions(self) -> list[tuple[Entry, Decision]]:
        return [
            (entry, decision) for entry, decision in self.items if decision.deletes_source or decision.deletes_graft
        ]

    @property
    def freed(self) -> int:
        return sum(decision.freed for _, decision in self.items)

    def rounds_fp32(self, settings: RetentionSettings) -> bool:
        """By the successor's dtype, so that no other checkpoint is opened."""
        recorded = (entry for entry, each in self.deletions if each.deletes_source and each.record.undo_needs)
        rounds = settings.undo == "rounded" and self.around.fp32_share >= SMALL_SHARE
        return rounds and any(not self.around.own[entry.name].is_adapter for entry in recorded)

    @property
    def successor(self) -> Entry | None:
        """Why the older ones may go."""
        return next((entry for entry, _ in self.items if entry.name == self.around.successor), None)


def plan_for(
    root: Path, entries: list[Entry], wanted: Wanted | None, settings: RetentionSettings, busy: Collection[str] = ()
) -> CleanupPlan:
    metric = settings.metric or next((card.ranked_by for card in reversed(cards_of(entries).values())), "eval_loss")
    higher = higher_is_better(metric) if settings.higher_is_better is None else settings.higher_is_better
    settings = settings.model_copy(update={"metric": metric, "higher_is_better": higher})
    around = read_surroundings(root, entries, wanted, metric)
    grafts_nothing = wanted is None and not any(entry.facts.graft.exists for entry in entries)
    records = records_of(entries, around, settings, grafts_nothing, busy)
    decisions = plan_cleanup(records, settings, tree_bytes(root) if settings.disk_budget else 0)
    return CleanupPlan(list(zip(entries, decisions, strict=True)), around)

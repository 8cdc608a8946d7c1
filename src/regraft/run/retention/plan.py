"""What a clean-up would do now: the facts, the invariants and the policy, put together. Deletes nothing."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from regraft.checkpoints.layouts.places import bytes_of_run
from regraft.graft.manifest import InputRecord
from regraft.graft.undo.inputs import bytes_to_copy, inputs_of_undo, without_a_copy
from regraft.run.ranking import higher_is_better
from regraft.run.retention.policy import Decision, plan_cleanup
from regraft.run.retention.records import records_of
from regraft.run.retention.settings import RetentionSettings
from regraft.run.retention.surroundings import Surroundings, read_surroundings
from regraft.run.scan import CheckpointStatus, scores_by_name
from regraft.run.scores import ranked_by
from regraft.run.spec import GraftSpec


@dataclass(frozen=True)
class CleanupPlan:
    items: list[tuple[CheckpointStatus, Decision]]
    around: Surroundings

    @property
    def deletions(self) -> list[tuple[CheckpointStatus, Decision]]:
        return [
            (status, decision) for status, decision in self.items if decision.deletes_source or decision.deletes_graft
        ]

    @property
    def freed(self) -> int:
        return sum(decision.freed for _, decision in self.items)

    @cached_property
    def input_bytes(self) -> int:
        """The size of the copies of local inputs that the new undo records would need."""
        needed: set[InputRecord] = set()
        for status, decision in self.deletions:
            is_recorded = decision.record.undo_needs and decision.deletes_source and not decision.deletes_graft
            if status.manifest and is_recorded and not self.around.own[status.name].is_adapter:
                inputs = inputs_of_undo(status.manifest.inputs, status.manifest.options)
                needed |= {*without_a_copy(inputs, self.around.input_copies).values()}
        return bytes_to_copy(needed)

    @property
    def last_good(self) -> CheckpointStatus | None:
        return next((status for status, _ in self.items if status.name == self.around.last_good), None)

    @property
    def successor(self) -> CheckpointStatus | None:
        """Why the older ones may go."""
        return next((status for status, _ in self.items if status.name == self.around.successor), None)


def plan_for(
    root: Path,
    statuses: list[CheckpointStatus],
    spec: GraftSpec | None,
    settings: RetentionSettings,
    spared: Collection[str] = (),
) -> CleanupPlan:
    all_scores = scores_by_name(statuses)
    metric = settings.metric or ranked_by(all_scores) or ("instructions" if all_scores else "eval_loss")
    if settings.metric or settings.higher_is_better is not None or not all_scores:  # Else `best` is as for ROOT/best.
        higher = higher_is_better(metric) if settings.higher_is_better is None else settings.higher_is_better
        settings = settings.model_copy(update={"metric": metric, "higher_is_better": higher})
    around = read_surroundings(root, statuses, spec, metric)
    grafts_nothing = spec is None and not any(status.facts.graft.exists for status in statuses)
    records = records_of(statuses, around, settings, grafts_nothing, spared)
    decisions = plan_cleanup(records, settings, bytes_of_run(root) if settings.disk_budget else 0)
    return CleanupPlan(list(zip(statuses, decisions, strict=True)), around)

"""The stage that deletes what the retention policy allows of each checkpoint."""

import logging
from collections.abc import Iterator
from functools import partial

from regraft.checkpoints.layouts.places import bytes_of_run
from regraft.core.formatting import size_text
from regraft.core.process.pool import Progress
from regraft.run.context import RunContext
from regraft.run.retention.delete import clean_one
from regraft.run.retention.plan import CleanupPlan, plan_for
from regraft.run.retention.policy import Decision
from regraft.run.retention.settings import RetentionSettings
from regraft.run.stage import Action, Done, Section, Snapshot, Stage

log = logging.getLogger(__name__)


def _plan(snapshot: Snapshot, retention: RetentionSettings) -> CleanupPlan:
    context = snapshot.context
    return plan_for(context.root, [*snapshot.checkpoints.values()], snapshot.spec, retention, context.stages)


class CleanUp(Stage):
    name = "clean up"
    slot = "disk"
    unfinished = "is not cleaned up yet"
    section = Section("retention", RetentionSettings, "If present, clean up. `{}` turns it on.")
    changes_checkpoints = True
    failure_may_lapse = False

    def describe(self, context: RunContext) -> str:
        return f"clean up: {context.retention.model_dump_json() if context.retention else 'nothing is deleted'}"

    def begin(self, context: RunContext) -> None:
        if context.retention is None:
            log.info(
                "nothing will be deleted. To free space as grafts are verified: --cleanup, or a `retention` section"
            )
            return
        log.info("clean-up is on: an older checkpoint's files go once the policy allows it and their checks pass")
        if context.retention.undo == "none":
            log.warning("with `retention.undo: none`, the weights of a cleaned-up checkpoint cannot be had back")

    def look(self, snapshot: Snapshot) -> dict[str, Decision]:
        if (retention := snapshot.context.retention) is None:
            return {}
        plan = _plan(snapshot, retention)
        return {status.name: decision for status, decision in plan.deletions}

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        for name, decision in self.found(snapshot).items():
            status = snapshot.checkpoints[name]
            yield Action(self, name, status, (status.graft_facts.written_ns, decision.deletes_graft), lock=name)

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done | None:
        assert context.retention
        call = partial(clean_one, context.root, action.name, context.read_spec(), context.retention, context.stages)
        freed = context.pool.call(action.name, partial(call, context.residual_source))
        return None if freed is None else Done(freed=freed)

    def waits_for(self, earlier: Stage, context: RunContext) -> bool:
        return context.retention is None or not earlier.is_waived(context.retention)

    def finish(self, snapshot: Snapshot) -> None:
        root, retention = snapshot.context.root, snapshot.context.retention
        if retention is None:
            if freed := _plan(snapshot, RetentionSettings()).freed:
                log.info("nothing was deleted. `regraft clean` or --cleanup would free %s", size_text(freed))
        elif retention.disk_budget and (used := bytes_of_run(root)) > retention.disk_budget:
            budget = size_text(retention.disk_budget)
            log.warning("%s holds %s, over its budget of %s. `regraft status` says why", root, size_text(used), budget)

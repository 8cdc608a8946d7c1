"""Keeps the backup whole: sends what it lacks, fetches what a restored run lacks, and checks the earlier copies."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.core.process.pool import Progress
from regraft.run.context import RunContext
from regraft.run.markers import RUN, Markers
from regraft.run.resuming import resume_in
from regraft.run.retention.settings import RetentionSettings
from regraft.run.scan import CheckpointStatus
from regraft.run.stage import Action, Done, Snapshot, Stage
from regraft.run.uploads import Uploads
from regraft.stages.backup import restoring
from regraft.stages.backup import sending as backup
from regraft.stages.backup.parts import BackupPlan, has_source, text_parts
from regraft.stages.destinations.receipts import audit_receipts, has_receipts

_TEXTS, _OLDER = "the generated texts", "the older checkpoints"


def _plan(snapshot: Snapshot) -> BackupPlan:
    context = snapshot.context
    return BackupPlan(context.root, [*snapshot.models], context.publish, _undo(context), snapshot.spec is not None)


def _undo(context: RunContext) -> str:
    return (context.retention or RetentionSettings()).undo


class BackUp(Stage):
    """Sends the newest checkpoint and the last good one, so that a slow link never falls further behind."""

    name = "back up"
    slot = "network"
    subject = "the backup of {}"

    def look(self, snapshot: Snapshot) -> dict[str, bool]:
        """Whether each checkpoint to resume from has its copy, the newest first; and then the generated texts."""
        if not snapshot.context.publish.backup:
            return {}
        plan = _plan(snapshot)
        urgent = {status.name for status in plan.urgent}
        found = {status.name: status.name not in urgent for status in plan.to_resume}
        texts = text_parts(snapshot.context.root, with_replies=False)  # New replies come with a new report.
        return found | ({} if all(map(plan.receipt, texts)) else {_TEXTS: False})

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        for name, has_copy in self.found(snapshot).items():
            if not has_copy:
                status = snapshot.checkpoints.get(name)
                yield Action(self, name, status, status and status.checkpoint.last_change, backup.LOCK)

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done | None:
        if action.status is None:
            context.pool.call(action.name, partial(backup.back_up_texts, context.sender), may_restart=False)
            return Done()
        if _is_overtaken(context.root, action.status):  # While it waited to retry.
            return None
        call = partial(backup.back_up, context.sender, action.status.checkpoint.reload())
        url = context.pool.call(action.name, call, may_restart=False)
        return Done(event="checkpoint.backed-up", payload={"url": url}) if url else None

    def holds_from_clean_up(self, retention: RetentionSettings) -> bool:
        return not retention.allow_unpublished

    def shortfalls(self, snapshot: Snapshot) -> Iterator[str]:
        has_resumable = not self.found(snapshot).keys().isdisjoint(snapshot.checkpoints)
        if snapshot.context.publish.backup and snapshot.checkpoints and not has_resumable:
            yield "no checkpoint can be resumed, so the backup has none to resume from"


def _is_overtaken(root: Path, status: CheckpointStatus) -> bool:
    """True if a newer checkpoint has been saved, and has no copy yet either."""
    resume = resume_in(Markers(root), find_checkpoints(root))
    if resume is None or (resume.step or 0) <= (status.checkpoint.step or 0):
        return False
    return not Uploads(root).backed_up(resume)


class BackUpWeights(Stage):
    """Sends what gives each other model back: its own weights or, after clean-up, its graft and its undo record."""

    name = "back up the weights of"
    slot = "network"
    subject = "the backup of the weights of {}"

    def look(self, snapshot: Snapshot) -> dict[str, tuple[bool, object]]:
        """For each model that is due: whether that can wait until the end of the run, and what would be sent."""
        context = snapshot.context
        if not context.publish.backup:
            return {}
        plan, due = _plan(snapshot), dict[str, tuple[bool, object]]()
        unpublished = {each.name for each in Uploads(context.root, plan.markers).unpublished([*snapshot.models])}
        for name in plan.due():
            status = plan.models.get(name)
            # What is about to be published or cleaned up would be sent twice.
            can_wait = name in unpublished and not (status and has_source(status))
            if status and has_source(status) and context.retention:
                is_undecided = name in unpublished or status.awaits_scores
                can_wait = is_undecided or plan.has_receipt(name, "resume") or context.mode not in ("training", "watch")
            due[name] = can_wait, status and (status.state, status.fingerprint, status.facts.graft.written_ns)
        return due

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        for name, (can_wait, inputs) in self.found(snapshot).items():
            yield Action(self, name, snapshot.checkpoints.get(name), inputs, backup.LOCK, last=can_wait)

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done:
        call = partial(backup.back_up_weights, context.sender, action.name, context.read_spec(), _undo(context))
        context.pool.call(action.name, call, may_restart=False)
        return Done()

    def waits_for(self, earlier: Stage, context: RunContext) -> bool:
        return earlier.slot == "disk"  # Only those change a checkpoint's files, its graft or its record.


class Restore(Stage):
    """Fetches the rest of a run whose newest checkpoint has been restored."""

    name = "restore"
    slot = "network"
    subject = "the restore of {}"

    def look(self, snapshot: Snapshot) -> dict[str, bool]:
        context = snapshot.context
        return {_OLDER: True} if context.publish.backup and Markers(context.root, RUN).keys(RUN, "restoring") else {}

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        return (Action(self, name, lock=restoring.LOCK) for name in self.found(snapshot))

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done:
        context.pool.call(action.name, partial(restoring.restore_the_rest, context.sender), may_restart=False)
        return Done("the older checkpoints are restored")


class Audit(Stage):
    """Checks that earlier copies are still there. What it finds missing is then sent like anything else."""

    name = "check"
    slot = "network"
    subject = "the check of {}"

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        if snapshot.context.publish.destinations:
            yield Action(self, "the copies", once=True)

    def run(self, context: RunContext, action: Action, progress: Progress) -> None:
        if has_receipts(context.root):
            context.pool.call(action.name, partial(audit_receipts, context.root, context.publish), may_restart=False)

"""Copies the resume checkpoint and the undo records to the backup, and checks that earlier copies are still there."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from regraft.layouts.discovery import find_checkpoints
from regraft.process.pool import Progress
from regraft.publish import backup
from regraft.publish.receipts import audit_receipts, has_receipts
from regraft.retention.settings import RetentionSettings
from regraft.rundir.markers import Markers
from regraft.rundir.resuming import resume_in
from regraft.rundir.scan import CheckpointStatus
from regraft.rundir.uploads import Uploads
from regraft.stages.context import RunContext
from regraft.stages.stage import Action, Done, Snapshot, Stage


class BackUp(Stage):
    """Always of the newest, so that a slow link skips checkpoints and never falls further behind."""

    name = "back up"
    slot = "network"
    subject = "the backup of {}"

    def look(self, snapshot: Snapshot) -> dict[str, bool]:
        """Whether the resume checkpoint has its copy."""
        if not snapshot.context.publish.backup:
            return {}
        markers = Markers(snapshot.context.root)
        resume = resume_in(markers, [status.checkpoint for status in snapshot.checkpoints.values()])
        return {resume.name: Uploads(markers.root, markers).backed_up(resume) is not None} if resume else {}

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        for name, has_copy in self.found(snapshot).items():
            if not has_copy:
                status = snapshot.checkpoints[name]
                yield Action(self, name, status, status.checkpoint.last_change, backup.LOCK)

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done | None:
        assert action.status
        if _is_overtaken(context.root, action.status):  # While it waited to retry.
            return None
        call = partial(backup.back_up, context.sender, action.status.checkpoint.reload())
        url = context.pool.call(action.name, call, may_restart=False)
        return Done(event="checkpoint.backed-up", payload={"url": url}) if url else None

    def holds_from_clean_up(self, retention: RetentionSettings) -> bool:
        return not retention.allow_unpublished

    def shortfalls(self, snapshot: Snapshot) -> Iterator[str]:
        if snapshot.context.publish.backup and snapshot.checkpoints and not self.found(snapshot):
            yield "no checkpoint can be resumed, so there is no backup"


def _is_overtaken(root: Path, status: CheckpointStatus) -> bool:
    resume = resume_in(Markers(root), find_checkpoints(root))
    return resume is not None and (resume.step or 0) > (status.checkpoint.step or 0)


class BackUpUndo(Stage):
    name = "back up the undo record of"
    slot = "network"
    subject = "the backup of the undo record of {}"

    def look(self, snapshot: Snapshot) -> dict[str, CheckpointStatus]:
        context = snapshot.context
        due = Uploads(context.root).undo_to_back_up([*snapshot.checkpoints.values()]) if context.publish.backup else []
        return {status.name: status for status in due}

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        return (Action(self, name, status, status.undo, backup.LOCK) for name, status in self.found(snapshot).items())

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done:
        assert action.status
        call = partial(backup.back_up_undo_record, context.sender, action.status.checkpoint.reload())
        context.pool.call(action.name, call, may_restart=False)
        return Done()

    def waits_for(self, earlier: Stage, context: RunContext) -> bool:
        return earlier.slot == "disk"  # Only those can change the record.


class Audit(Stage):
    """What it finds missing is then sent like anything else."""

    name = "check"
    slot = "network"
    subject = "the check of {}"

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        if snapshot.context.publish.destinations:
            yield Action(self, "the copies", once=True)

    def run(self, context: RunContext, action: Action, progress: Progress) -> None:
        if has_receipts(context.root):
            context.pool.call(action.name, partial(audit_receipts, context.root), may_restart=False)

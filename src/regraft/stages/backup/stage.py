"""The stages that keep the backup whole: two send what it lacks, and one fetches what a restored run lacks."""

from collections.abc import Iterator, Set
from functools import partial
from pathlib import Path

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.core.findings import Finding
from regraft.core.formatting import size_text
from regraft.core.keys import literal_key
from regraft.core.process.pool import Progress
from regraft.run.context import RunContext
from regraft.run.keeping import Run, Stages
from regraft.run.marks import Marks
from regraft.run.model import CheckpointModel, Model
from regraft.run.resuming import resume_in
from regraft.run.retention.settings import RetentionSettings
from regraft.run.stage import Action, Done, Outlook, Snapshot, Stage
from regraft.stages.backup import checking, restoring, sending
from regraft.stages.backup.parts import BackupPlan, text_parts
from regraft.stages.destinations.owner import Sender
from regraft.stages.destinations.receipts import Receipts, destinations_of, expect
from regraft.stages.destinations.settings import publish_settings
from regraft.stages.destinations.transfer import reaching

_TEXTS, _OLDER = "the generated texts", "the older checkpoints"


def _plan(snapshot: Snapshot) -> BackupPlan:
    context = snapshot.context
    return BackupPlan(snapshot.run, context.stages, _undo(context), grafts=snapshot.spec is not None)


def _undo(context: RunContext) -> str:
    return (context.retention or RetentionSettings()).undo


class BackUp(Stage):
    """The stage that backs up the newest checkpoint and the last good one.

    It skips those in between, so that a slow link never falls further behind.
    """

    name = "back up"
    slot = "network"
    subject = "the backup of {}"
    waiver = "allow_unpublished"

    @property
    def check_name(self) -> str:
        return "publish"  # That is the config's section for the backup too.

    def check(self, context: RunContext, outlook: Outlook) -> Iterator[Finding]:
        if url := (settings := publish_settings(context.stages)).backup:
            Sender(context.root, settings, outlook.fingerprint()).check(url, outlook.restart)
            yield Finding("ok", "publish", f"{url} can be written.")
            with reaching(url) as store:
                copy = restoring.copy_to_restore(store, context.root)
            if copy:
                yield Finding("ok", "restore", f"{copy.name}, {size_text(copy.size)}, will be fetched from {url}.")

    def begin(self, context: RunContext) -> None:
        """Stores in the run's record which backup this run uses, so that later commands wait for it too.

        If `publish.backup` is unset, `regraft merge` leaves the stored backup in force, and a run that trains clears
        it.
        """
        url = publish_settings(context.stages).backup
        if url or context.mode == "training":
            expect(context.root, backup=literal_key(url) if url else "")

    def look(self, snapshot: Snapshot) -> dict[str, bool]:
        """Returns, by name, whether each checkpoint to resume from is in the backup, newest first.

        A last entry, which is False, is added if the generated texts are not backed up.
        """
        if not publish_settings(snapshot.context.stages).backup:
            return {}
        plan = _plan(snapshot)
        urgent = {model.name for model in plan.urgent}
        found = {model.name: model.name not in urgent for model in plan.to_resume}
        texts = text_parts(snapshot.context.root, with_replies=False)  # New replies always come with a new report.
        return found | ({} if all(map(plan.receipt, texts)) else {_TEXTS: False})

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        for name, has_copy in self.found(snapshot).items():
            if not has_copy:
                model = snapshot.checkpoints.get(name)
                yield Action(self, name, model, model and model.checkpoint.last_change, sending.LOCK)

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done | None:
        sender, model = Sender.of(context), action.model
        if not isinstance(model, CheckpointModel):
            context.pool.call(action.name, partial(sending.back_up_texts, sender), may_restart=False)
            return Done()
        if _is_overtaken(context.root, model):  # That can happen while this action waits to retry.
            return None
        call = partial(sending.back_up, sender, model.checkpoint.reload())
        url = context.pool.call(action.name, call, may_restart=False)
        return Done(event="checkpoint.backed-up", payload={"url": url}) if url else None

    def shortfalls(self, snapshot: Snapshot) -> Iterator[str]:
        has_resumable = not self.found(snapshot).keys().isdisjoint(snapshot.checkpoints)
        if publish_settings(snapshot.context.stages).backup and snapshot.checkpoints and not has_resumable:
            yield "no checkpoint can be resumed, so the backup has none to resume from"

    def holds(self, run: Run) -> dict[str, str]:
        """Returns the checkpoints that clean-up must keep because they are newer than the backup, with that reason.

        They run up to and including the one to resume from.
        """
        receipts = Receipts.of(run)
        if not receipts.expected.backup or run.resume is None:
            return {}
        ahead: list[str] = []
        for model in run.checkpoints:
            was_sent = receipts.last_sent(model.name, "resume")
            # Another checkpoint may have taken the name of the one that was sent.
            is_backed_up = was_sent and (not model.facts.saved or receipts.resumable_copy(model.checkpoint))
            ahead = [] if is_backed_up else [*ahead, model.name]
            if model.name == run.resume.name:
                break
        return dict.fromkeys(ahead, "it is newer than the backup")

    def facts(self, run: Run, model: Model) -> dict[str, str | None]:
        if not isinstance(model, CheckpointModel):
            return {}
        receipt = Receipts(run.root, [model], run.record).resumable_copy(model.checkpoint)
        return {"backup": receipt.place if receipt else None}

    def has_copies(self, root: Path) -> bool:
        return bool(destinations_of(root).backup)

    def check_copies(self, root: Path, stages: Stages) -> None:
        checking.check_all_copies(root, stages)

    def copied_files(self, run: Run, stages: Stages, at_stake: Set[Path]) -> set[Path]:
        return checking.files_with_lasting_copies(BackupPlan(run, stages), at_stake)


def _is_overtaken(root: Path, model: CheckpointModel) -> bool:
    """True if a newer checkpoint than this one now awaits its backup, so that this one can be skipped."""
    resume = resume_in(Marks(root), find_checkpoints(root))
    if resume is None or (resume.step or 0) <= (model.step or 0):
        return False
    return not Receipts(root).resumable_copy(resume)


class BackUpWeights(Stage):
    """The stage that backs up the weights of the models that training will not resume from.

    It sends a checkpoint's own weights or, after clean-up, its graft and its undo record.
    """

    name = "back up the weights of"
    slot = "network"
    subject = "the backup of the weights of {}"

    def look(self, snapshot: Snapshot) -> dict[str, tuple[bool, object]]:
        """Returns a pair for each model that needs a backup.

        The first value says whether the backup can wait until the run ends. The second changes whenever the files to
        send do.
        """
        context = snapshot.context
        if not publish_settings(context.stages).backup:
            return {}
        plan, due = _plan(snapshot), dict[str, tuple[bool, object]]()
        unpublished = {model.name for model in plan.receipts.unpublished(snapshot.run.models)}
        for name in plan.due():
            model = plan.models.get(name)
            # What is about to be published or cleaned up would be sent twice.
            if not (isinstance(model, CheckpointModel) and model.has_source):
                can_wait = name in unpublished
            elif context.retention:
                is_undecided = name in unpublished or model.awaits_scores
                has_copy = plan.receipts.last_sent(name, "resume") is not None
                can_wait = is_undecided or has_copy or context.mode not in ("training", "watch")
            else:
                can_wait = False
            due[name] = can_wait, model and (model.state, model.save_key, model.graft_facts.written_ns)
        return due

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        for name, (can_wait, inputs) in self.found(snapshot).items():
            yield Action(self, name, snapshot.checkpoints.get(name), inputs, sending.LOCK, last=can_wait)

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done:
        sender, spec = Sender.of(context), context.read_spec()
        call = partial(sending.back_up_weights, sender, action.name, spec, context.stages, _undo(context))
        context.pool.call(action.name, call, may_restart=False)
        return Done()

    def waits_for(self, earlier: Stage, context: RunContext) -> bool:
        return earlier.slot == "disk"  # Only those stages change a checkpoint's files, its graft or its undo record.


class Restore(Stage):
    """Fetches the rest of a run whose newest checkpoint has been restored."""

    name = "restore"
    slot = "network"
    subject = "the restore of {}"

    def look(self, snapshot: Snapshot) -> dict[str, bool]:
        context = snapshot.context
        is_due = publish_settings(context.stages).backup and destinations_of(context.root).is_restoring
        return {_OLDER: True} if is_due else {}

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        return (Action(self, name, lock=restoring.LOCK) for name in self.found(snapshot))

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done:
        context.pool.call(action.name, partial(restoring.restore_the_rest, Sender.of(context)), may_restart=False)
        return Done("the older checkpoints are restored")

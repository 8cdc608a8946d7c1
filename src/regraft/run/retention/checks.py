"""The checks that must pass before a deletion, and the undo record that they write. Needs the checkpoint's lock."""

import errno
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.core.errors import BusyError, DamagedOutputError, RegraftError, TransientError
from regraft.core.formatting import size_text
from regraft.core.storage import folders_of, free_bytes, sync
from regraft.graft.plan import plan_graft
from regraft.graft.recompute import check_against_source, residual_source_of
from regraft.graft.sources import ResidualSource, Source
from regraft.graft.undo.cleaned import find_cleaned
from regraft.graft.undo.record import discard, record_folder, superseded
from regraft.graft.undo.recording import Recording, check_record, keep_inputs_of
from regraft.graft.verify import verify_unedited
from regraft.run.facts import manifest_key, read_back_key
from regraft.run.marks import Marks
from regraft.run.model import CheckpointModel
from regraft.run.resuming import is_known_finite
from regraft.run.retention.settings import RetentionSettings

log = logging.getLogger(__name__)


def check_newest_sound(planned: Checkpoint, marks: Marks) -> None:
    """Raises unless the checkpoint that stays for resuming is still what the plan took it for. Syncs it to the disk."""
    newest_sound = planned.reload()
    problem = newest_sound.why_incomplete or (not planned.why_not_resumable and newest_sound.why_not_resumable)
    if problem := problem or (not is_known_finite(newest_sound, marks) and "it has changed"):
        raise TransientError(
            f"{newest_sound.path}: was to stay for resuming, but {problem}. So the clean-up has stopped."
        )
    _sync_files(newest_sound)


def check_last_good(planned: CheckpointModel) -> None:
    """Raises unless the last good checkpoint can still be resumed. Syncs it to the disk."""
    good = planned.checkpoint.reload()
    with suppress(FileNotFoundError):
        if good.fingerprint() == planned.fingerprint and not good.why_not_resumable:
            _sync_files(good)
            return
    # Another process may have found a newer good one, and cleaned this one up. So the plan is made again.
    raise BusyError(f"{good.path}: changed since the plan was made")


def _sync_files(checkpoint: Checkpoint) -> None:
    names, folder = {*checkpoint.own_files, *checkpoint.weight_files}, checkpoint.folder
    for path in (*(folder / name for name in names), *folders_of(folder, names), checkpoint.path.parent):
        sync(path)


def check_before_deleting(
    model: CheckpointModel,
    settings: RetentionSettings,
    residual_source: ResidualSource | None,
    marks: Marks,
    make_room: Callable[[], None],
) -> None:
    """Checks a graft against its checkpoint, and writes the undo record, before the checkpoint's files are deleted.

    `make_room` deletes the optimizer state. It is called only if the disk has no room for the undo record.
    """
    assert model.manifest
    manifest, source = model.manifest, Source.locate(model.checkpoint.path)
    try:
        verify_unedited(model.graft)
        # The graft exists, and `retention.allow_lossy` has decided whether a doubt about it matters.
        options = replace(manifest.options, allow_unrelated=True)
        plan = plan_graft(source, residual_source or residual_source_of(manifest), options, read_once=False)
        check_against_source(model.graft, manifest, plan)
    except DamagedOutputError:
        marks.mark(model.name, "damaged", manifest_key(model.graft))
        raise
    marks.mark(model.name, "read-back", read_back_key(model.graft, manifest))
    folder = record_folder(model.graft, manifest)
    recording = Recording(marks.root, plan, model.graft, manifest, exact=settings.undo == "exact")
    del plan  # With many tensors, the record needs its memory.
    if folder.is_dir() and not _is_sound(recording, folder):  # An interrupted clean-up left it.
        discard(folder)
    if settings.undo != "none" and not folder.is_dir():
        _record(recording, folder, model.checkpoint, make_room)
    for older in superseded(model.graft, manifest):
        discard(older)
    if recording.rounded and settings.undo == "rounded":
        log.info("%s: its fp32 weights will come back rounded to bf16, as `retention.undo: rounded` asks", model.name)


def check_before_finishing(model: CheckpointModel, residual_source: ResidualSource | None, marks: Marks) -> None:
    """Checks the graft and the undo record again before an interrupted deletion goes on. They may have been harmed."""
    try:
        verify_unedited(model.graft)
    except DamagedOutputError:
        marks.mark(model.name, "damaged", manifest_key(model.graft))
        raise
    if cleaned := find_cleaned(str(model.checkpoint.path), model.graft, None):
        cleaned = replace(cleaned, given=residual_source.pinned() if residual_source else {})
        check_record(cleaned)
        keep_inputs_of(marks.root, cleaned)


def _is_sound(recording: Recording, folder: Path) -> bool:
    with suppress(RegraftError, OSError):
        recording.prove(folder)
        return True
    return False


def _record(recording: Recording, folder: Path, checkpoint: Checkpoint, make_room: Callable[[], None]) -> None:
    """Writes a checkpoint's undo record.

    If the disk is full, it first deletes the optimizer state, provided that this frees enough.
    """
    try:
        recording.commit(folder)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        needed, free = recording.measure(), free_bytes(folder.parent)
        statuses = [checkpoint.contents[name] for name in checkpoint.optimizer_files]
        disk = folder.parent.stat().st_dev
        spare = sum(status.st_size for status in statuses if status.st_nlink == 1 and status.st_dev == disk)
        # Room that is said to be free and is not, as under a quota, does not count.
        if spare + (free if free < needed else 0) < needed:
            raise TransientError(
                f"{folder.parent}: its undo record and the copies of its inputs need {size_text(needed)}, the disk is "
                f"full, and its files that hold no weights would free only {size_text(spare)}. Free some space."
            ) from None
        make_room()
        log.warning("%s: the disk is full, so its optimizer state went first, for the undo record", checkpoint.name)
        recording.commit(folder)

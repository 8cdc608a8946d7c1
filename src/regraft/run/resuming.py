"""Finds the checkpoint that a run can go on from: the newest that is whole and holds no NaN or infinity.

Checking for NaN reads every value, so the result is remembered in a mark.
"""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.discovery import find_checkpoints, resume_point
from regraft.core.keys import literal_key
from regraft.run.classify import State
from regraft.run.marks import MarkKind, Marks
from regraft.run.model import CheckpointModel

log = logging.getLogger(__name__)


def files_key(folder: Path, names: Iterable[str]) -> str:
    """Returns a key of the files' names, sizes and times. The backup names its copies by it."""
    stats = ((name, (folder / name).stat()) for name in sorted(names))
    return literal_key([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])


def resume_in(marks: Marks, checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Returns the newest resumable checkpoint that is not known to have diverged. It reads no weights."""
    return resume_point([checkpoint for checkpoint in checkpoints if not _is_marked(checkpoint, marks, "diverged")])


def newest_sound_in(marks: Marks, checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Returns the checkpoint that must stay so that older ones may be deleted.

    That is the one to resume from, or else the newest complete one that is not known to hold NaN or infinity.
    """
    numbered = (
        checkpoint
        for checkpoint in reversed(checkpoints)
        if checkpoint.step is not None and not checkpoint.why_incomplete
    )
    sound = (
        checkpoint
        for checkpoint in numbered
        if not checkpoint.glance.not_finite and not _is_marked(checkpoint, marks, "diverged")
    )
    return resume_in(marks, checkpoints) or next(sound, None)


def last_good(marks: Marks, models: Sequence[CheckpointModel]) -> CheckpointModel | None:
    """Returns the newest resumable checkpoint whose graft has succeeded and has not failed the quality gate.

    A warning that a checkpoint may not descend from the base can mean that training ruined it. Such a checkpoint is
    returned only if all others that qualify had that warning too.
    """
    doubtful = None
    for model in reversed(models):
        checkpoint = model.checkpoint
        is_decided = model.state is State.GRAFTED and not model.awaits_scores
        if is_decided and model.manifest and not model.failed_the_gate and resume_in(marks, [checkpoint]):
            if not model.manifest.report.doubtful_lineage:
                return model
            doubtful = doubtful or model
    return doubtful


def graft_read_every_value(model: CheckpointModel) -> bool:
    """True if making the graft would have shown NaN or infinity anywhere in the checkpoint."""
    report = model.manifest.report if model.manifest else None
    return report is not None and not (report.from_instruct or report.partly_grafted)


def settle(root: Path) -> None:
    """Checks the checkpoint to resume from for NaN and infinity, and then older ones until one is free of them."""
    marks, checkpoints = Marks(root), find_checkpoints(root)
    while (chosen := resume_in(marks, checkpoints)) and not prove_finite(chosen, marks):
        checkpoints.remove(chosen)


def is_known_finite(checkpoint: Checkpoint, marks: Marks) -> bool:
    return _is_marked(checkpoint, marks, "finite")


def prove_finite(checkpoint: Checkpoint, marks: Marks) -> bool:
    """Returns whether a checkpoint is free of NaN and infinity. Reads all its values, unless a mark says that it is."""
    if is_known_finite(checkpoint, marks):
        return True
    before, as_copied = checkpoint.fingerprint(), files_key(checkpoint.folder, checkpoint.files)
    if problem := checkpoint.why_diverged():
        log.warning("%s is no checkpoint to resume from: %s", checkpoint.name, problem)
    marks.forget(checkpoint.name, "finite", "diverged")
    for key in (before, as_copied) if problem else (before,):
        marks.mark(checkpoint.name, "diverged" if problem else "finite", key)
    return not problem


def _is_marked(checkpoint: Checkpoint, marks: Marks, kind: MarkKind) -> bool:
    with suppress(FileNotFoundError):
        return bool(keys := marks.keys(checkpoint.name, kind)) and checkpoint.fingerprint() in keys
    return False

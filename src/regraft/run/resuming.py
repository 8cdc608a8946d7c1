"""The checkpoint that a run can go on from: whole, and not diverged. Reading all of its values is done once."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.discovery import find_checkpoints, resume_point
from regraft.run.classify import State
from regraft.run.markers import Markers, MarkKind
from regraft.run.scan import CheckpointStatus
from regraft.run.uploads import files_key

log = logging.getLogger(__name__)


def resume_in(markers: Markers, checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """By what is known so far."""
    return resume_point([each for each in checkpoints if not _is_marked(each, markers, "diverged")])


def successor_in(markers: Markers, checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """The one that makes older ones dispensable: the resume checkpoint, or else the newest with sound weights."""
    numbered = (each for each in reversed(checkpoints) if each.step is not None and not each.why_incomplete)
    sound = (each for each in numbered if not each.glance.not_finite and not _is_marked(each, markers, "diverged"))
    return resume_in(markers, checkpoints) or next(sound, None)


def last_good(markers: Markers, statuses: Sequence[CheckpointStatus]) -> CheckpointStatus | None:
    """The newest checkpoint that can be resumed, and whose graft has succeeded and has passed any gate.

    A graft that was warned of its lineage may be of a ruined checkpoint, so it counts only if every graft was.
    """
    doubtful = None
    for status in reversed(statuses):
        checkpoint = status.checkpoint
        is_decided = status.state is State.GRAFTED and not status.awaits_scores
        if is_decided and status.manifest and status.label != "gated" and resume_in(markers, [checkpoint]):
            if not status.manifest.report.doubtful_lineage:
                return status
            doubtful = doubtful or status
    return doubtful


def graft_read_every_value(status: CheckpointStatus) -> bool:
    """True if making the graft would have shown NaN or infinity anywhere in the checkpoint."""
    report = status.manifest.report if status.manifest else None
    return report is not None and not (report.from_instruct or report.partly_grafted)


def settle(root: Path) -> None:
    """Read the resume checkpoint's values, and those of the one before for as long as they are not finite."""
    markers, checkpoints = Markers(root), find_checkpoints(root)
    while (chosen := resume_in(markers, checkpoints)) and not prove_finite(chosen, markers):
        checkpoints.remove(chosen)


def is_known_finite(checkpoint: Checkpoint, markers: Markers) -> bool:
    return _is_marked(checkpoint, markers, "finite")


def prove_finite(checkpoint: Checkpoint, markers: Markers) -> bool:
    if is_known_finite(checkpoint, markers):
        return True
    before, as_copied = checkpoint.fingerprint(), files_key(checkpoint.folder, checkpoint.files)
    if problem := checkpoint.why_diverged():
        log.warning("%s is no checkpoint to resume from: %s", checkpoint.name, problem)
    markers.forget(checkpoint.name, "finite", "diverged")
    for key in (before, as_copied) if problem else (before,):
        markers.mark(checkpoint.name, "diverged" if problem else "finite", key)
    return not problem


def _is_marked(checkpoint: Checkpoint, markers: Markers, kind: MarkKind) -> bool:
    with suppress(FileNotFoundError):
        return bool(keys := markers.keys(checkpoint.name, kind)) and checkpoint.fingerprint() in keys
    return False

"""Makes ROOT safe to train into: a trainer never writes over a checkpoint."""

import logging
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.checkpoints.layouts.places import export_of, is_apart, trainers_folder
from regraft.core.errors import InputError
from regraft.core.formatting import few
from regraft.core.storage import sync
from regraft.graft.undo.record import records_of
from regraft.run.attempts import ATTEMPTS_FILE
from regraft.run.markers import Markers, MarkKind, lock_in
from regraft.run.resuming import resume_in
from regraft.run.run_file import RUN_FILE, read_run_settings
from regraft.run.scores import TUNED, forget_scores
from regraft.run.tuned import scan_tuned

SET_ASIDE = "set-aside"
_RESTART = f"Choose another output_dir, or pass --restart to move the old run into {SET_ASIDE}/ and start afresh."
_OF_THE_FOLDER: tuple[MarkKind, ...] = (
    *("failed", "damaged", "read-back", "finite", "finished", "restored"),
    *("backed-up", "undo-backed-up", "weights-backed-up", "graft-backed-up", "files-backed-up"),
    *("cleaned", "earned", "deleting", "left", "pruned", "pruning"),
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    resume: Checkpoint | None
    in_the_way: list[Checkpoint]
    count: int  # Of all checkpoints under ROOT.


def plan_start(root: Path, base: str | None, restart: bool = False) -> Start:
    """Where training would start, and what must be moved first. Refuses a ROOT that would lose its run."""
    checkpoints = find_checkpoints(root)
    if restart or not checkpoints:
        return Start(None, checkpoints, len(checkpoints))
    earlier_base = (read_run_settings(root).get("model") or {}).get("base")
    if earlier_base and base and earlier_base != base:
        raise InputError(f"{root}: holds a run of {earlier_base}, not of {base}. {_RESTART}")
    resume = resume_in(Markers(root), checkpoints)
    if resume:
        return Start(resume, [each for each in checkpoints if (each.step or 0) > (resume.step or 0)], len(checkpoints))
    # Our own trainer, killed during its very first save, has nothing to lose.
    if (root / RUN_FILE).exists() and len(checkpoints) == 1 and checkpoints[0].why_incomplete:
        return Start(None, checkpoints, 1)
    newest = checkpoints[-1]
    cause = newest.why_not_resumable or "it holds NaN or infinity"
    raise InputError(f"{root}: none of its checkpoints can be resumed ({newest.name}: {cause}). {_RESTART}")


def set_aside(root: Path, checkpoints: Sequence[Checkpoint]) -> None:
    if not checkpoints:
        return
    resumes = len(checkpoints) < len(find_checkpoints(root))
    folder = root / SET_ASIDE / f"{time.strftime('%Y%m%d_%H%M%S')}_{time.time_ns() % 10**9:09d}"
    folder.mkdir(parents=True)
    for record in filter(Path.exists, (root / RUN_FILE, root / ATTEMPTS_FILE)):
        (folder / record.name).write_bytes(record.read_bytes())
    tuned = scan_tuned(root, [], None)
    if tuned and not {each.name for each in checkpoints}.isdisjoint(tuned.sources):
        checkpoints = [*checkpoints, tuned.checkpoint]
    for checkpoint in checkpoints:
        with lock_in(root, checkpoint.name, checkpoint.path, wait=True):
            # One that is a file has a folder for its graft, and the tuned model's export is beside it.
            for path in {checkpoint.path, root / checkpoint.name, export_of(checkpoint.path)}:
                with suppress(FileNotFoundError):
                    path.rename(folder / path.name)
            Markers(root).forget(checkpoint.name, *_OF_THE_FOLDER)
            forget_scores(root, checkpoint.name)
    for changed in (folder, folder.parent, root):
        sync(changed)
    if (out := (read_run_settings(root).get("merge") or {}).get("out")) and is_apart(Path(out)):
        _set_grafts_aside(Path(out), {each.name for each in checkpoints} if resumes else None, folder.name)
    log.warning("moved %s to %s, out of the trainer's way", few(each.name for each in checkpoints), folder)


def _set_grafts_aside(out: Path, names: Collection[str] | None, stamp: str) -> None:
    """In the folder of `merge.out`, where they would compete with the new run's. None stands for all."""
    everything = [*(each.name for each in find_checkpoints(out)), TUNED]
    for name in everything if names is None else names:
        with lock_in(out, name, out / name, wait=True):
            for path in filter(Path.exists, (out / name, export_of(out / name), *records_of(out / name))):
                (out / SET_ASIDE / stamp).mkdir(parents=True, exist_ok=True)
                path.rename(out / SET_ASIDE / stamp / path.name)
            Markers(out).forget(name, *_OF_THE_FOLDER)
            forget_scores(out, name)
    sync(out)


def was_set_aside(root: Path, name: str) -> bool:
    return any((folder / name).exists() for folder in trainers_folder(root).glob(f"{SET_ASIDE}/*"))

"""Makes ROOT safe to train into: a trainer never writes over a checkpoint."""

import logging
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.checkpoints.layouts.places import is_apart, trainers_folder, variants_of
from regraft.core.errors import InputError
from regraft.core.formatting import few
from regraft.core.storage import sync
from regraft.graft.undo.record import records_of
from regraft.run.attempts import ATTEMPTS_FILE
from regraft.run.locks import lock_in
from regraft.run.marks import Marks
from regraft.run.record import forget_model
from regraft.run.resuming import resume_in
from regraft.run.run_file import RUN_FILE, read_run_settings
from regraft.run.scores import TUNED, forget_scores
from regraft.run.tuned import scan_tuned

SET_ASIDE = "set-aside"
_RESTART = f"Choose another output_dir, or pass --restart to move the old run into {SET_ASIDE}/ and start afresh."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    resume: Checkpoint | None
    in_the_way: list[Checkpoint]  # The checkpoints that the trainer would write over.
    count: int  # The number of checkpoints under ROOT.


def plan_start(root: Path, base: str | None, restart: bool = False) -> Start:
    """Returns where training would start, and what must be moved first. Raises if starting would lose a run."""
    checkpoints = find_checkpoints(root)
    if restart or not checkpoints:
        return Start(None, checkpoints, len(checkpoints))
    earlier_base = (read_run_settings(root).get("model") or {}).get("base")
    if earlier_base and base and earlier_base != base:
        raise InputError(f"{root}: holds a run of {earlier_base}, not of {base}. {_RESTART}")
    resume = resume_in(Marks(root), checkpoints)
    if resume:
        return Start(
            resume,
            [checkpoint for checkpoint in checkpoints if (checkpoint.step or 0) > (resume.step or 0)],
            len(checkpoints),
        )
    # Our own trainer, killed during its very first save, has nothing to lose.
    if (root / RUN_FILE).exists() and len(checkpoints) == 1 and checkpoints[0].why_incomplete:
        return Start(None, checkpoints, 1)
    newest = checkpoints[-1]
    cause = newest.why_not_resumable or "it holds NaN or infinity"
    raise InputError(f"{root}: none of its checkpoints can be resumed ({newest.name}: {cause}). {_RESTART}")


def set_aside(root: Path, checkpoints: Sequence[Checkpoint]) -> None:
    """Moves checkpoints into a new folder under ROOT/set-aside, with their grafts and a tuned model made from them."""
    if not checkpoints:
        return
    resumes = len(checkpoints) < len(find_checkpoints(root))
    folder = root / SET_ASIDE / f"{time.strftime('%Y%m%d_%H%M%S')}_{time.time_ns() % 10**9:09d}"
    folder.mkdir(parents=True)
    for record in filter(Path.exists, (root / RUN_FILE, root / ATTEMPTS_FILE)):
        (folder / record.name).write_bytes(record.read_bytes())
    places = {checkpoint.name: checkpoint.path for checkpoint in checkpoints}
    if (tuned := scan_tuned(root, [], None)) and not places.keys().isdisjoint(tuned.sources):
        places[TUNED] = tuned.graft
    for name, place in places.items():
        with lock_in(root, name, place, wait=True):
            # A checkpoint that is one file has a folder for its graft, and the tuned model's variants are beside it.
            for path in {place, root / name, variants_of(place)}:
                with suppress(FileNotFoundError):
                    path.rename(folder / path.name)
            forget_model(root, name)
            forget_scores(root, name)
    for changed in (folder, folder.parent, root):
        sync(changed)
    if (out := (read_run_settings(root).get("merge") or {}).get("out")) and is_apart(Path(out)):
        _set_grafts_aside(Path(out), places if resumes else None, folder.name)
    log.warning("moved %s to %s, out of the trainer's way", few(places), folder)


def _set_grafts_aside(out: Path, names: Collection[str] | None, stamp: str) -> None:
    """Moves the named grafts into set-aside/ in the `merge.out` folder.

    There they cannot compete with the new run's grafts. If `names` is None, all grafts are moved.
    """
    everything = [*(checkpoint.name for checkpoint in find_checkpoints(out)), TUNED]
    for name in everything if names is None else names:
        with lock_in(out, name, out / name, wait=True):
            for path in filter(Path.exists, (out / name, variants_of(out / name), *records_of(out / name))):
                (out / SET_ASIDE / stamp).mkdir(parents=True, exist_ok=True)
                path.rename(out / SET_ASIDE / stamp / path.name)
            forget_model(out, name)
            forget_scores(out, name)
    sync(out)


def was_set_aside(root: Path, name: str) -> bool:
    return any((folder / name).exists() for folder in trainers_folder(root).glob(f"{SET_ASIDE}/*"))

"""Finds the folder that stands for a run, from the folder that the user names."""

import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.checkpoints.layouts.model_files import weight_files
from regraft.checkpoints.layouts.places import BESIDE_A_GRAFT, is_apart, note_trainers_folder, trainers_folder
from regraft.core.errors import InputError, UsageError, explaining_os_errors
from regraft.core.formatting import few
from regraft.graft.manifest import MANIFEST
from regraft.run.claim import SET_ASIDE
from regraft.run.run_file import RUN_FILE

_DEEPEST = 3  # lightning_logs/version_0/checkpoints
_MOST_FOLDERS = 500  # It may hold a whole data set.

log = logging.getLogger(__name__)


class SavesBelowError(InputError):
    """`regraft merge --watch` has found that the trainer saves into a subfolder of the watched folder."""


def run_folder(named: Path, out: Path | None) -> Path:
    """Returns the folder that serves as ROOT: `out` if it is given, and else the folder with the checkpoints.

    The checkpoints may be one level below the named folder, which is where accelerate saves them.
    """
    with explaining_os_errors(named):
        folder = trainers_folder(named)
        if below := only_run_below(folder):
            log.info("the checkpoints are in %s", below)
        if out is None and not is_apart(named):
            return below or named
        keep_apart(out or named, below or folder)
        return out or named


def keep_apart(out: Path, folder: Path) -> None:
    """Makes `out` the place of all that regraft writes for the checkpoints in `folder`."""
    real_out, real = out.resolve(), folder.resolve()
    earlier = trainers_folder(out) if is_apart(out) else None
    if earlier and earlier.resolve() == real:
        return
    if earlier and find_checkpoints(earlier):
        raise UsageError(f"{out}: holds the grafts of {earlier}, not of {folder}. Give each run an --out of its own.")
    places = [checkpoint.path.resolve() for checkpoint in find_checkpoints(folder)]
    if real_out == real or any(map(real_out.is_relative_to, places)):
        raise UsageError(f"{out}: is the trainer's folder, or in a checkpoint. Choose an --out outside them.")
    if not earlier and (others := [found.name for found in find_checkpoints(out) if not _is_regrafts(found.path)]):
        raise UsageError(f"{out}: holds checkpoints of its own ({few(others)}). Choose another --out.")
    if earlier:
        log.info("%s has no checkpoints, so %s now takes them from %s", earlier, out, folder)
    note_trainers_folder(out, folder)


def _is_regrafts(folder: Path) -> bool:
    """True if a folder is a graft, or one of those that regraft keeps beside a graft, such as an undo record."""
    return (folder / MANIFEST).exists() or bool(BESIDE_A_GRAFT.fullmatch(folder.name))


def only_run_below(folder: Path) -> Path | None:
    """Returns the one subfolder that holds checkpoints, if `folder` itself holds none."""
    if (folder / RUN_FILE).exists() or find_checkpoints(folder):
        return None
    runs = list(_runs_below(folder, 1))
    return runs[0] if len(runs) == 1 else None


def what_else_is_in(folder: Path, *, has_checkpoints: bool, has_ended: bool) -> str | None:
    """Returns a hint about models in `folder` that `regraft merge` does not graft, or None.

    They are checkpoints in deeper folders, or a model saved in `folder` itself. The hint says how to graft them.
    """
    with suppress(OSError):
        if not has_checkpoints and (runs := [shlex.quote(str(run)) for run in _runs_below(folder, _DEEPEST)]):
            return f"There are checkpoints further down. Name one run's folder: {few(runs, 5)}"
        # A trainer's final model has the weights of its last step.
        if (
            not has_ended
            and weight_files(folder)
            and not (folder / MANIFEST).exists()
            and (folder / "config.json").exists()
        ):
            return f"The folder itself holds a model. To graft it: regraft graft {shlex.quote(str(folder))} --out DIR"
    return None


def _runs_below(folder: Path, depth: int) -> Iterator[Path]:
    level = [folder]
    for _ in range(depth):
        found = (path for parent in level for path in _subfolders(parent))
        level = []
        for path in islice(found, _MOST_FOLDERS):
            with suppress(OSError):
                if find_checkpoints(path):
                    yield path
                else:
                    level.append(path)


def _subfolders(folder: Path) -> list[Path]:
    with suppress(OSError), os.scandir(folder) as entries:
        names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        paths = (folder / name for name in sorted(names) if name[0] != "." and name != SET_ASIDE)
        return [path for path in paths if not is_apart(path)]
    return []

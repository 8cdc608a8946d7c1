"""Finds the checkpoint that `Checkpointing` is asked to load, and the best validation loss that it has saved."""

import logging
import math
import re
from contextlib import suppress
from pathlib import Path

from regraft.checkpoints.layouts import loop
from regraft.checkpoints.layouts.trainer import STATE
from regraft.core.errors import InputError
from regraft.core.formatting import few
from regraft.core.storage import read_json

_KIND = re.compile(r"recent|best|epoch_[0-9]{3,}")

log = logging.getLogger(__name__)


def saved_in(root: Path) -> list[loop.LoopCheckpoint]:
    """Returns the checkpoints that `Checkpointing` has saved in a folder, oldest first."""
    folders = [path for path in root.iterdir() if path.is_dir() and loop.NAME.fullmatch(path.name)]
    return loop.LoopCheckpoint.in_order(dict.fromkeys(folders)) if folders else []


def choose(root: Path, wanted: str) -> Path | None:
    """Returns the newest undamaged checkpoint that fits `wanted`: `recent`, `best`, `epoch_NNN` or a folder's name.

    Returns None on a first run, or if `best` is wanted and no checkpoint was saved with a `val_loss`. In any other
    case, finding none raises, because the caller would otherwise train from the start.
    """
    saved = saved_in(root)
    fitting = [
        checkpoint
        for checkpoint in saved
        if wanted
        in (checkpoint.name, checkpoint.kind if checkpoint.kind != "epoch" else f"epoch_{checkpoint.epoch:03d}")
    ]
    if not fitting and wanted not in ("", "..") and Path(wanted).name == wanted and (root / wanted).is_dir():
        return root / wanted  # The user has renamed this checkpoint.
    problems = []
    for checkpoint in reversed(fitting):
        if wanted == checkpoint.name:  # A diverged checkpoint loads by its exact name, so that the user can inspect it.
            problem = checkpoint.why_damaged()
        else:
            problem = checkpoint.why_damaged() or checkpoint.why_diverged()
        if not problem:
            return checkpoint.path
        log.warning("%s is damaged, and is passed over: %s", checkpoint.path, problem)
        problems.append(f"{checkpoint.name}: {problem}")
    if problems:
        raise InputError(
            f"{root}: no {wanted} checkpoint is whole ({problems[0]}). "
            "Restore one from a backup, or use another checkpoint_dir."
        )
    if wanted == "best" and saved:
        log.warning("%s has no best checkpoint, since none was saved with a val_loss, so nothing is loaded", root)
    elif saved or not _KIND.fullmatch(wanted):
        present = (
            f"The folder has {few(checkpoint.name for checkpoint in reversed(saved))}"
            if saved
            else "The folder has none at all"
        )
        raise InputError(
            f'{root}: has no checkpoint {wanted!r}. {present}. Ask for "recent", "best", an epoch such as "epoch_003", '
            "or the name of a folder in it."
        )
    return None


def best_loss(root: Path) -> float:
    """Returns the lowest `val_loss` among the `best_…` checkpoints in `root`, or infinity if there is none."""
    losses = []
    for checkpoint in saved_in(root):
        loss = checkpoint.own_score("val_loss") if checkpoint.kind == "best" else None
        if loss is not None:
            with suppress(InputError, OSError, KeyError, TypeError, ValueError):
                loss = float(read_json(checkpoint.path / STATE)["val_loss"])  # The name has only four decimals.
            losses.append(loss)
    return min(losses, default=math.inf)

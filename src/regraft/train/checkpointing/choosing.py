"""Which folder a load means, and the best loss so far."""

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
    folders = [path for path in root.iterdir() if path.is_dir() and loop.NAME.fullmatch(path.name)]
    return loop.LoopCheckpoint.in_order(dict.fromkeys(folders)) if folders else []


def choose(root: Path, wanted: str) -> Path | None:
    """Returns the newest whole checkpoint that `wanted` names.

    None means a first run, or that no `val_loss` has made a best checkpoint yet. Any other miss raises, because the
    caller would go on to train from the start.
    """
    saved = saved_in(root)
    fitting = [
        each
        for each in saved
        if wanted in (each.name, each.kind if each.kind != "epoch" else f"epoch_{each.epoch:03d}")
    ]
    if not fitting and wanted not in ("", "..") and Path(wanted).name == wanted and (root / wanted).is_dir():
        return root / wanted  # One that the user has renamed.
    problems = []
    for checkpoint in reversed(fitting):
        if wanted == checkpoint.name:  # Someone may want to look into a run that diverged.
            problem = checkpoint.why_damaged()
        else:
            problem = checkpoint.why_damaged() or checkpoint.why_diverged()
        if not problem:
            return checkpoint.path
        log.warning("%s is damaged, and is passed over: %s", checkpoint.path, problem)
        problems.append(f"{checkpoint.name}: {problem}")
    if problems:
        raise InputError(
            f"{root}: no {wanted} checkpoint is whole ({problems[0]}). Restore one, or use another folder."
        )
    if wanted == "best" and saved:
        log.warning("%s has no best checkpoint, since none was saved with a val_loss, so nothing is loaded", root)
    elif saved or not _KIND.fullmatch(wanted):
        present = f"It has {few(each.name for each in reversed(saved))}" if saved else "It has none at all"
        raise InputError(
            f'{root}: has no checkpoint {wanted!r}. {present}. Ask for "recent", "best", an epoch such as "epoch_003", '
            "or the name of a folder in it."
        )
    return None


def best_loss(root: Path) -> float:
    losses = []
    for checkpoint in saved_in(root):
        loss = checkpoint.own_score("val_loss") if checkpoint.kind == "best" else None
        if loss is not None:
            with suppress(InputError, OSError, KeyError, TypeError, ValueError):
                loss = float(read_json(checkpoint.path / STATE)["val_loss"])  # The name has only four decimals.
            losses.append(loss)
    return min(losses, default=math.inf)

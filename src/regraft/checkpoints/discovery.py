"""Finds a run's checkpoints, oldest first, and the one to resume from."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from regraft.checkpoints.checkpoint import Checkpoint
from regraft.checkpoints.plain import PlainCheckpoint
from regraft.checkpoints.trainer import ARGUMENTS, STATE, TrainerCheckpoint

_PREFIX = "checkpoint-"


def natural_order(name: str) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def step_of(name: str) -> int | None:
    found = re.fullmatch(rf"{_PREFIX}([0-9]+)", name)
    return int(found[1]) if found else None


def find_checkpoints(root: Path) -> list[Checkpoint]:
    if not root.is_dir():
        return []
    with os.scandir(root) as entries:
        names = [entry.name for entry in entries if entry.name.startswith(_PREFIX) and _is_own_folder(entry, root)]
    names.sort(key=natural_order)
    numbered = [name for name in names if step_of(name) is not None]
    is_trainers_run = any((root / name / file).exists() for name in reversed(numbered) for file in (STATE, ARGUMENTS))
    checkpoints: list[Checkpoint] = []
    for name in names:
        path, step = root / name, step_of(name)
        if is_trainers_run if step is not None else (path / STATE).exists():
            checkpoints.append(TrainerCheckpoint(path, step))
        else:
            checkpoints.append(PlainCheckpoint(path, step, may_be_growing=[name] == numbered[-1:]))
    return checkpoints


def _is_own_folder(entry: os.DirEntry[str], root: Path) -> bool:
    """A link such as `checkpoint-best` to a sibling is only a second name."""
    return entry.is_dir() and not (entry.is_symlink() and Path(entry.path).resolve().parent == root.resolve())


def newest_complete(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    return next((each for each in reversed(checkpoints) if each.step is not None and not each.why_incomplete), None)


def resume_point(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    return next((each for each in reversed(checkpoints) if not each.why_not_resumable), None)

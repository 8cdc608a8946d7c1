"""Finds a run's checkpoints, oldest first, and the one to resume from."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from regraft.layouts import loop, megatron
from regraft.layouts.accelerator import FIRST_RANDOM_STATE, AcceleratorCheckpoint
from regraft.layouts.checkpoint import Checkpoint
from regraft.layouts.model_files import GRAFT_FOLDER, is_model_file, is_training_file
from regraft.layouts.plain import PlainCheckpoint
from regraft.layouts.sharded import DistributedCheckpoint, ZeroCheckpoint
from regraft.layouts.trainer import ARGUMENTS, STATE, TrainerCheckpoint
from regraft.weights import dcp, zero
from regraft.weights.index import is_named_like_weights

# Steps and epochs cannot be put in one order, so a run's order is that of the first of these series that it has.
_SERIES = ("checkpoint-", "checkpoint_", megatron.PREFIX, "global_step", "step-", "step_", "epoch-", "epoch_")
_NUMBERED = re.compile(rf"({'|'.join(_SERIES)})([0-9]+)")


def natural_order(name: str) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def find_checkpoints(root: Path) -> list[Checkpoint]:
    """Those outside the run's order come last, and have no step: they are grafted, and never deleted."""
    if not root.is_dir():
        return []
    with os.scandir(root) as entries:
        names = [entry.name for entry in entries if _is_own_folder(entry, root) and _is_checkpoint(Path(entry))]
    names.sort(key=natural_order)
    numbered = list(filter(None, map(_NUMBERED.fullmatch, names)))
    series = min((found[1] for found in numbered), key=_SERIES.index, default=None)
    steps = {root / found[0]: int(found[2]) for found in numbered if found[1] == series}
    ordered = _of_one_layout(steps) if steps else loop.in_saved_order(root, list(filter(loop.NAME.fullmatch, names)))
    others = sorted({*names} - {each.name for each in ordered}, key=natural_order)
    return [*ordered, *(_outside_the_order(root / name) for name in others)]


def _is_checkpoint(folder: Path) -> bool:
    if re.match(rf"checkpoint-|{megatron.PREFIX}[0-9]{{7}}$", folder.name) or loop.NAME.fullmatch(folder.name):
        return True
    if not _NUMBERED.fullmatch(folder.name):
        return False
    # `step_100` might as well hold the user's plots.
    names = [path.name for path in folder.glob("*")]
    is_saved = any(test(name) for name in names for test in (is_model_file, is_training_file, is_named_like_weights))
    has_shards = dcp.metadata_folder(folder) is not None or any(folder.glob("*/*_states.pt"))
    return is_saved or GRAFT_FOLDER in names or has_shards


def _of_one_layout(steps: Mapping[Path, int | None]) -> list[Checkpoint]:
    """One that is half written, or cleaned up, does not show its layout, so any of them speaks for all."""
    paths = list(steps)

    def any_has(*files: str) -> bool:
        return any((path / file).exists() for path in reversed(paths) for file in files)

    if paths[0].name.startswith(megatron.PREFIX):
        return [megatron.MegatronCheckpoint(*each) for each in steps.items()]
    if any_has(STATE, ARGUMENTS):
        return [TrainerCheckpoint(*each) for each in steps.items()]
    if any_has(FIRST_RANDOM_STATE):
        return [AcceleratorCheckpoint(path, steps[path], before) for before, path in pairwise([None, *paths]) if path]
    if any(map(zero.shard_folder, reversed(paths))):
        return [ZeroCheckpoint(*each) for each in steps.items()]
    if any(map(dcp.metadata_folder, reversed(paths))):
        return [DistributedCheckpoint(*each) for each in steps.items()]
    return [PlainCheckpoint(path, step, path == paths[-1] and step is not None) for path, step in steps.items()]


def _outside_the_order(path: Path) -> Checkpoint:
    return loop.LoopCheckpoint(path, None) if loop.NAME.fullmatch(path.name) else _of_one_layout({path: None})[0]


def _is_own_folder(entry: os.DirEntry[str], root: Path) -> bool:
    """A link such as `checkpoint-best` to a sibling is only a second name."""
    return entry.is_dir() and not (entry.is_symlink() and Path(entry.path).resolve().parent == root.resolve())


def newest_complete(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    return next((each for each in reversed(checkpoints) if each.step is not None and not each.why_incomplete), None)


def resume_point(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    return next((each for each in reversed(checkpoints) if each.step is not None and not each.why_not_resumable), None)

"""Finds a run's checkpoints, oldest first, and the one to resume from."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.model_files import GRAFT_FOLDER, is_model_file, is_training_file
from regraft.checkpoints.layouts.places import BESIDE_A_GRAFT, FILE_SUFFIX, is_apart, trainers_folder
from regraft.checkpoints.layouts.plain import PlainCheckpoint
from regraft.checkpoints.layouts.registry import LAYOUTS, layout_of
from regraft.checkpoints.weights import dcp
from regraft.checkpoints.weights.index import is_named_like_weights


def _series() -> list[str]:
    """Returns the prefixes of numbered checkpoint folders, in order of preference.

    Steps and epochs cannot be put in one order, so a run is ordered by the first of these prefixes that it uses.
    """
    particular = [prefix for layout in LAYOUTS for prefix in layout.series]
    return ["checkpoint-", "checkpoint_", *particular, "global_step", "step-", "step_", "epoch-", "epoch_"]


def natural_order(name: str) -> list[int | str]:
    """Returns a sort key that puts `checkpoint-9` before `checkpoint-10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def find_checkpoints(root: Path) -> list[Checkpoint]:
    """Returns a run's checkpoints, oldest first.

    A checkpoint that has no place in the run's order comes last and has no step. It is grafted, but never deleted.
    """
    if not is_apart(root):
        return _found_in(root, [])
    with os.scandir(root) as entries:  # Grafts that are kept apart from the trainer's folder outlive their checkpoints.
        grafted = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    checkpoints = _found_in(trainers_folder(root), grafted)
    for checkpoint in checkpoints:
        checkpoint.root, checkpoint.graft = root, root / checkpoint.name
    return checkpoints


def _found_in(root: Path, grafted: list[str]) -> list[Checkpoint]:
    series = _series()
    pattern = re.compile(rf"({'|'.join(map(re.escape, series))})([0-9]+)")
    entries = list(os.scandir(root)) if root.is_dir() else []
    # An undo record shows a checkpoint whose graft has been moved away.
    recorded = [name.rpartition(".undo-")[0] for name in grafted if ".undo-" in name]
    grafted = [name for name in (*grafted, *recorded) if not BESIDE_A_GRAFT.fullmatch(name)]
    names = {entry.name for entry in entries if _is_checkpoint(entry, root, pattern)}
    folders = _in_order(
        root, {*names, *(name for name in grafted if _is_named(name) or pattern.fullmatch(name))}, pattern
    )
    rest = [entry.name for entry in entries if entry.name not in names and _may_be_a_file_checkpoint(entry)]
    files = [save for layout in LAYOUTS for save in layout.found_among(root, [*rest, *grafted])]
    for checkpoint in files if any(folder.step is not None for folder in folders) else ():
        checkpoint.step = None
    return sorted([*folders, *files], key=lambda save: save.step is None) if files else folders


def _may_be_a_file_checkpoint(entry: os.DirEntry[str]) -> bool:
    """True if a folder entry is a single-file checkpoint, or the folder for such a file's graft or undo record."""
    with suppress(OSError):
        is_folder = entry.is_dir(follow_symlinks=False)
        return entry.name.endswith(FILE_SUFFIX) or (is_folder and _holds_a_graft(Path(entry)))
    return False


def _holds_a_graft(folder: Path) -> bool:
    return os.path.exists(folder / GRAFT_FOLDER) or any(folder.glob(f"{GRAFT_FOLDER}.undo-*"))


def _in_order(root: Path, found: set[str], pattern: re.Pattern[str]) -> list[Checkpoint]:
    names, series = sorted(found, key=natural_order), _series()
    numbered = list(filter(None, map(pattern.fullmatch, names)))
    first = min((found_name[1] for found_name in numbered), key=series.index, default=None)
    steps: dict[Path, int | None] = {
        root / found_name[0]: int(found_name[2]) for found_name in numbered if found_name[1] == first
    }
    for layout in (known for known in LAYOUTS if known.numbers_itself):
        steps = steps or dict.fromkeys(root / name for name in names if layout.is_named(name))
    ordered = layout_of(*steps).in_order(steps) if steps else []
    others = sorted({*names} - {save.name for save in ordered}, key=natural_order)
    return [*ordered, *(layout_of(root / name)(root / name, None) for name in others)]


def _is_named(name: str) -> bool:
    return name.startswith("checkpoint-") or any(layout.is_named(name) for layout in LAYOUTS)


def _is_checkpoint(entry: os.DirEntry[str], root: Path, numbered: re.Pattern[str]) -> bool:
    is_named = _is_named(entry.name)
    try:
        if not (is_named or numbered.fullmatch(entry.name)) or not _is_own_folder(entry, root):
            return False
        return is_named or _holds_a_save(Path(entry))
    except FileNotFoundError:
        return False
    except OSError:  # The folder is listed, and is later reported as unreadable.
        return True


def _holds_a_save(folder: Path) -> bool:
    """True if a folder with a numbered name holds a trainer's files or a graft, and so is a checkpoint.

    The name alone cannot tell, because a folder such as `step_100` might hold the user's plots.
    """
    names = os.listdir(folder)
    is_saved = any(test(name) for name in names for test in (is_model_file, is_training_file, is_named_like_weights))
    has_shards = dcp.metadata_folder(folder) is not None or any(folder.glob("*/*_states.pt"))
    return is_saved or _holds_a_graft(folder) or has_shards or layout_of(folder) is not PlainCheckpoint


def _is_own_folder(entry: os.DirEntry[str], root: Path) -> bool:
    """True if the entry is a folder, and not a symlink such as `checkpoint-best` to another folder of the run."""
    return entry.is_dir() and not (entry.is_symlink() and Path(entry.path).resolve().parent == root.resolve())


def can_export(root: Path) -> bool:
    """True if the run has checkpoints, such as Megatron's, that transformers cannot load until they are converted."""
    return any(checkpoint.is_exportable for checkpoint in find_checkpoints(root))


def newest_complete(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    return next((save for save in reversed(checkpoints) if save.step is not None and not save.why_incomplete), None)


def resume_point(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Returns the newest checkpoint that training can resume from, or None."""
    return next((save for save in reversed(checkpoints) if save.step is not None and not save.why_not_resumable), None)

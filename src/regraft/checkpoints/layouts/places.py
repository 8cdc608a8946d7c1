"""Tells where a run's checkpoints are, and where their grafts go.

Both are under the run's folder, ROOT, unless `merge --out DIR` was used. DIR then holds all that regraft writes, and
stands for ROOT wherever a run's folder is asked for: one small file in DIR says where the trainer saves.
"""

import re
from pathlib import Path

from regraft.checkpoints.layouts.model_files import GRAFT_FOLDER
from regraft.core.errors import InputError
from regraft.core.storage import json_bytes, read_json, refuse_later_format, replace_file, tree_bytes

SOURCE_FILE = ".regraft/source.json"
FORMAT_VERSION = 1
JOURNAL = ".regraft/generations-v1"  # In the trainer's folder: every reply that a generator has given.
FILE_SUFFIX = ".ckpt"  # Of a checkpoint that is one file. Its name is without it.
# A graft's undo record, its variants, its drafts, and what was set aside. The group is the graft's own name.
BESIDE_A_GRAFT = re.compile(r"\.?(.+?)\.(?:undo-[0-9a-f-]+|(?:old|edited)-[0-9]+|regraft-\w+|export(?:\.old-[0-9]+)?)")


def is_apart(root: Path) -> bool:
    """True if `root` is the folder of `merge --out`, which holds the grafts apart from the trainer's checkpoints."""
    return (root / SOURCE_FILE).is_file()


def trainers_folder(root: Path) -> Path:
    """Returns the folder that the trainer saves its checkpoints in."""
    if not is_apart(root):
        return root
    content = read_json(path := root / SOURCE_FILE)
    refuse_later_format(path, content.get("format_version"), FORMAT_VERSION)
    if not isinstance(content.get("root"), str):
        raise InputError(f"{path}: is damaged. Delete it; `regraft merge ROOT --out {root}` writes it again.")
    return Path(content["root"])


def note_trainers_folder(out: Path, folder: Path) -> None:
    replace_file(out / SOURCE_FILE, json_bytes({"format_version": FORMAT_VERSION, "root": str(folder)}))


def folders_of_run(root: Path) -> list[Path]:
    """Returns the folder that regraft writes a run's grafts under, and the folder that the trainer saves in.

    If they are the same, or one lies inside the other, only the outer folder is returned.
    """
    both = sorted({root, trainers_folder(root)})
    return both[:1] if both[-1].is_relative_to(both[0]) else both


def bytes_of_run(root: Path) -> int:
    return sum(map(tree_bytes, folders_of_run(root)))


def graft_of(root: Path, name: str) -> Path:
    return root / name if is_apart(root) else root / name / GRAFT_FOLDER


def variants_of(graft: Path) -> Path:
    """Returns the folder, beside a graft, that holds the graft's conversions to other formats, such as GGUF files."""
    return graft.with_name(f"{graft.name}.export")


def graft_inside(checkpoint: Path) -> Path:
    """Returns the folder inside a checkpoint where its graft goes, unless `merge --out` names another place.

    For a checkpoint that is one file, the graft goes inside a folder that is named after the file.
    """
    is_file = checkpoint.suffix == FILE_SUFFIX and not checkpoint.is_dir()
    return (checkpoint.with_suffix("") if is_file else checkpoint) / GRAFT_FOLDER


def checkpoint_of(graft: Path) -> Path:
    """Returns the path where this graft's checkpoint is, or was."""
    folder = trainers_folder(graft.parent) / graft.name if is_apart(graft.parent) else graft.parent
    return file if (file := folder.with_name(folder.name + FILE_SUFFIX)).is_file() else folder

"""Writes the folders of one `save_checkpoint` call: `recent_…`, and any `epoch_…` and `best_…` with its weights."""

import math
import os
import shutil
import time
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.checkpoints.layouts.loop import FORMAT_VERSION, LOG, RECORD, logged_saves
from regraft.checkpoints.layouts.trainer import STATE
from regraft.checkpoints.weights.blocks import FileRecord, record_of_file
from regraft.core.errors import TransientError, explaining_os_errors
from regraft.core.storage import json_bytes, replace_file, staged, sync, write_synced
from regraft.run.locks import lock_in
from regraft.train.checkpointing.states import identity, random_state_file

_COLUMNS = "Time Checkpoint_Type Epoch Step Train_Loss Val_Loss Train_Acc Val_Acc Tokens_Trained Dirname"


@dataclass(frozen=True)
class Save:
    kinds: list[str]  # The recent one first.
    model: torch.nn.Module  # Only for its config.
    weights: dict[str, Any]
    training: dict[str, Any]
    random_states: list[dict[str, Any]]  # Each rank's.
    progress: dict[str, Any]


def write_save(root: Path, save: Save) -> Path:
    """Writes the checkpoint folders of one `save_checkpoint` call, and returns the path of the `recent_…` folder."""
    with explaining_os_errors(root), lock_in(root, "saving", root):
        for stale in root.glob(".*.regraft-new"):
            shutil.rmtree(stale)
        taken = [*logged_saves(root).values(), *(checkpoint.ordinal or 0 for checkpoint in find_checkpoints(root))]
        number = max(taken, default=0) + 1
        recent, *others = folders = [_unused(root, _name(kind, save.progress)) for kind in save.kinds]
        # The recent one appears last. A run that is killed before then repeats this save, and so loses no best one.
        with staged(recent) as draft:
            write_synced(draft / STATE, json_bytes(save.progress))
            _write_torch_files(draft, save)
            files = {path.name: _finished(path) for path in sorted(draft.iterdir())}
            _write_record(draft, number, files)
            shared = {name: record for name, record in files.items() if not name.endswith((".pt", ".pth"))}
            for folder in others:
                with staged(folder) as linked:
                    for name in shared:
                        _link(draft / name, linked / name)
                    _write_record(linked, number, shared)
        _log(root, save, folders)
    return recent


def _write_torch_files(folder: Path, save: Save) -> None:
    try:
        if save_pretrained := getattr(save.model, "save_pretrained", None):
            save_pretrained(folder, state_dict=save.weights, max_shard_size="5GB")
        else:
            save_file(_each_once(save.weights), folder / "model.safetensors", {"format": "pt"})
        torch.save(save.training, folder / "optimizer.pt")
        for rank, state in enumerate(save.random_states):
            torch.save(state, folder / random_state_file(rank, len(save.random_states)))
    except (RuntimeError, SafetensorError) as error:  # How both libraries report a failed write.
        raise TransientError(f"{folder.parent}: the save failed ({error}). Is the disk full?") from error


def _each_once(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns a state dict in which each tied tensor appears only once, under its first name.

    Any other tensors that share memory are copied, because safetensors refuses to save those.
    """
    once, seen, storages = {}, set(), set()
    for name, tensor in weights.items():
        if identity(tensor) not in seen:
            storage = tensor.untyped_storage().data_ptr()
            once[name] = (tensor.clone() if storage in storages else tensor).contiguous()
            seen.add(identity(tensor))
            storages.add(storage)
    return once


def _finished(path: Path) -> FileRecord:
    """Gives a written file the usual permissions, and returns its size and hash as read from the disk."""
    shutil.copymode(path.with_name(STATE), path)  # safetensors writes for its owner alone.
    return record_of_file(path)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(source, target)
        sync(target)


def _write_record(folder: Path, number: int, files: dict[str, FileRecord]) -> None:
    listed = {name: asdict(record) for name, record in files.items()}
    write_synced(folder / RECORD, json_bytes({"format_version": FORMAT_VERSION, "save": number, "files": listed}))


def _name(kind: str, progress: dict[str, Any]) -> str:
    epoch, loss, tokens = f"epoch_{progress['epoch']:03d}", progress["val_loss"], progress["tokens_trained"]
    place = epoch if kind == "epoch" else f"{kind}_{epoch}_step_{progress['step']:09d}"
    units = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K"))
    short = next((f"{tokens / size:.1f}{unit}" for size, unit in units if tokens >= size), str(tokens))
    return f"{place}_tokens_{short}_val={math.inf if loss is None else loss:.4f}"


def _unused(root: Path, name: str) -> Path:
    names = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(root / candidate for candidate in names if not os.path.lexists(root / candidate))


def _log(root: Path, save: Save, folders: list[Path]) -> None:
    progress = save.progress
    scores = (progress[key] for key in ("train_loss", "val_loss", "train_acc", "val_acc"))
    cells = [
        f"{progress['epoch']:03d}",
        f"{progress['step']:09d}",
        *("" if score is None else f"{score}" for score in scores),
    ]
    now, tokens = time.strftime("%Y-%m-%d %H:%M:%S"), str(progress["tokens_trained"])
    rows = [[now, kind, *cells, tokens, folder.name] for kind, folder in zip(save.kinds, folders, strict=True)]
    before = (root / LOG).read_bytes() if (root / LOG).exists() else b""
    text = "".join("\t".join(row) + "\n" for row in ([] if before else [_COLUMNS.split()]) + rows)
    replace_file(root / LOG, before + b"\n" * (before[-1:] not in b"\n") + text.encode())

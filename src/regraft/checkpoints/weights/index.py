"""Opens a folder's weights as one set of tensors, whatever their format and however many shards they have."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regraft.checkpoints.weights.header import read_safetensors, refuse_too_many
from regraft.checkpoints.weights.tensors import SourceFile, Tensor
from regraft.core.errors import InputError
from regraft.core.formatting import few
from regraft.core.storage import read_json

# The first two are in transformers' order of preference. Adapters and some residuals use the other two.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
INDEX_SUFFIX = ".index.json"
_OTHER_NAME = re.compile(r"[^.].*\.(pt|pth|ckpt|safetensors)|pytorch_model_fsdp\.bin")
_NOT_WEIGHTS = re.compile(r"optim|sched|scaler|rng|random|sampler|_states|train_state|common|-of-\d", re.IGNORECASE)
NESTING_KEYS = ("chat_vector", "state_dict", "model_state_dict", "model", "module", "state")


@dataclass(frozen=True)
class Weights:
    """A model's tensors by name. Their values are read only on demand."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    read_from: str  # Which of the folder's files were read, in words.
    config: dict[str, Any] | None = None  # The config, for a layout that has no config.json but records the same facts.

    @property
    def value_count(self) -> int:
        return sum(tensor.count for tensor in self.tensors.values())


def find_entry_file(folder: Path) -> Path | None:
    """Returns the single weight file in `folder`, or the index of its shards, or None."""
    candidates = (folder / (name + suffix) for name in WEIGHT_FILES for suffix in ("", INDEX_SUFFIX))
    if standard := next((path for path in candidates if path.is_file()), None):
        return standard
    others = [path for path in folder.iterdir() if is_named_like_weights(path.name)] if folder.is_dir() else []
    return others[0] if len(others) == 1 else None


def is_named_like_weights(name: str) -> bool:
    """True if a file may be a model that a hand-written loop saved under a name of its own."""
    return _OTHER_NAME.fullmatch(name) is not None and _NOT_WEIGHTS.search(name) is None


def open_weights(path: Path, *, may_be_empty: bool = False, read_once: bool = False) -> Weights:
    """Returns the tensors in a model's folder or in one weight file. Only the headers are read, and no values yet.

    Raises InputError if a weight file is missing or cut short.
    """
    entry = path if path.is_file() else _entry_file(path)
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for shard, promised in (_shards(entry) if entry.name.endswith(INDEX_SUFFIX) else {entry: []}).items():
        file = SourceFile(shard)
        if read_once:
            file.read_once()
        found, shard_metadata = _read_file(file)
        if absent := [name for name in promised if name not in found]:
            raise InputError(
                f"{shard}: lacks {few(absent)}, which the index {entry.name} lists as stored in this file. "
                "Copy or download the whole model again."
            )
        if twice := sorted(found.keys() & tensors.keys()):
            raise InputError(
                f"{shard}: {few(twice)} is in another shard too. Were all of the model's weight files saved together?"
            )
        tensors |= found
        metadata |= shard_metadata
        refuse_too_many(entry, len(tensors))
    if not tensors and not may_be_empty:
        raise InputError(f"{entry}: holds no tensors. Is it the right file?")
    return Weights(tensors, metadata, entry.name)


def _entry_file(folder: Path) -> Path:
    entry = find_entry_file(folder)
    if entry is None:
        if others := sorted(path.name for path in folder.glob("*") if is_named_like_weights(path.name)):
            raise InputError(
                f"{folder}: any of {few(others)} could be the model. Rename the model's file to {WEIGHT_FILES[1]}."
            )
        shards = any(folder.glob("*-of-*"))
        fix = (
            "Its shards lack their index file. Copy that file again."
            if shards
            else "Name the folder that holds the weights."
        )
        raise InputError(f"{folder}: no weights: none of {', '.join(WEIGHT_FILES)} or their index is there. {fix}")
    return entry


def files_read(entry: Path) -> list[str]:
    """Returns the names of the files that hold a model's weights, given its single weight file or its shard index.

    For an index, such as model.safetensors.index.json, they are the index and every shard that it names, even a shard
    that is missing.
    """
    with suppress(InputError, AttributeError, TypeError):
        if entry.name.endswith(INDEX_SUFFIX):
            return [entry.name, *sorted({*read_json(entry).get("weight_map", {}).values()})]
    return [entry.name]


def _shards(index: Path) -> dict[Path, list[str]]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise InputError(f"{index}: has no weight_map from tensor names to files. Copy or download it again.")
    refuse_too_many(index, len(weight_map))
    names: dict[str, list[str]] = {}
    for name, shard in weight_map.items():
        names.setdefault(shard, []).append(name)
    present = {path.name for path in index.parent.iterdir() if path.is_file()}
    if absent := sorted(names.keys() - present):
        raise InputError(f"{index}: names the shard {few(absent)}, which is not beside it. Copy or download it again.")
    return {index.with_name(shard): names[shard] for shard in sorted(names)}


def _read_file(file: SourceFile) -> tuple[dict[str, Tensor], dict[str, str]]:
    if file.path.suffix == ".safetensors":
        tensors, metadata = read_safetensors(file)
        return dict(tensors), metadata
    from regraft.checkpoints.weights.pickles import read_torch_file

    return state_dict_in(read_torch_file(file), file.path), {}


def state_dict_in(content: Any, path: Path) -> dict[str, Tensor]:
    """Returns the model's tensors in a saved object, looking under keys such as `state_dict` or `model`."""
    if not isinstance(content, dict):
        raise InputError(f"{path}: holds no state dict. Save `model.state_dict()`, or safetensors.")
    for key in NESTING_KEYS:
        if isinstance(content.get(key), dict):
            return state_dict_in(content[key], path)
    sections = [value for value in content.values() if isinstance(value, dict)]
    holders = [section for section in sections if any(isinstance(section.get(key), dict) for key in NESTING_KEYS)]
    if len(holders) == 1:  # Such as {"app": {"model": …, "optimizer": …}}.
        return state_dict_in(holders[0], path)
    return {name: value for name, value in content.items() if isinstance(name, str) and isinstance(value, Tensor)}

"""One index over a folder's weights, whatever their format and however many shards they have."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regraft.errors import InputError
from regraft.storage import read_json
from regraft.weights.header import read_safetensors
from regraft.weights.tensors import SourceFile, Tensor
from regraft.wording import few

# In transformers' order of preference, then the names that residuals go by.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
INDEX_SUFFIX = ".index.json"
_NESTING_KEYS = ("chat_vector", "state_dict", "model_state_dict", "model", "module", "state")


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def find_entry_file(folder: Path) -> Path | None:
    """The single weight file, or the index of the shards."""
    candidates = (folder / (name + suffix) for name in WEIGHT_FILES for suffix in ("", INDEX_SUFFIX))
    return next((path for path in candidates if path.is_file()), None)


def weight_files(folder: Path) -> list[Path]:
    """The files that `open_weights` reads."""
    entry = _entry_file(folder)
    return [entry, *_shards(entry)] if entry.name.endswith(INDEX_SUFFIX) else [entry]


def open_weights(folder: Path) -> Weights:
    """Read every header, and no values. Raises InputError unless the files are whole."""
    entry = _entry_file(folder)
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for shard, promised in (_shards(entry) if entry.name.endswith(INDEX_SUFFIX) else {entry: []}).items():
        found, shard_metadata = _read_file(SourceFile(shard))
        if absent := [name for name in promised if name not in found]:
            raise InputError(f"{shard}: lacks {few(absent)}, which {entry.name} places there. Copy the model again.")
        if twice := sorted(found.keys() & tensors.keys()):
            raise InputError(f"{shard}: {few(twice)} is in another shard too. Are these shards of one save?")
        tensors |= found
        metadata |= shard_metadata
    if not tensors:
        raise InputError(f"{entry}: holds no tensors. Is it the right file?")
    return Weights(tensors, metadata)


def _entry_file(folder: Path) -> Path:
    entry = find_entry_file(folder)
    if entry is None:
        shards = any(folder.glob("*-of-*"))
        fix = "Its shards lack their index file." if shards else "Name the folder that holds the weights."
        raise InputError(f"{folder}: no weights: none of {', '.join(WEIGHT_FILES)} or their index is there. {fix}")
    return entry


def _shards(index: Path) -> dict[Path, list[str]]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise InputError(f"{index}: has no weight_map from tensor names to files. Copy or download it again.")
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
    from regraft.weights.pickles import read_torch_file

    return _state_dict(read_torch_file(file), file.path), {}


def _state_dict(content: Any, path: Path) -> dict[str, Tensor]:
    if not isinstance(content, dict):
        raise InputError(f"{path}: holds no state dict. Save `model.state_dict()`, or safetensors.")
    for key in _NESTING_KEYS:
        if isinstance(content.get(key), dict):
            return _state_dict(content[key], path)
    return {name: value for name, value in content.items() if isinstance(name, str) and isinstance(value, Tensor)}

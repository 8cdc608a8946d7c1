"""Reads any trainer's saved weights, and matches them to the tensors of a model in memory, without changing it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from regraft.checkpoints.layouts.registry import open_model
from regraft.checkpoints.weights.index import NESTING_KEYS, find_entry_file, open_weights
from regraft.checkpoints.weights.pickles import NeedsCodeError
from regraft.checkpoints.weights.tensors import Tensor
from regraft.core.errors import InputError
from regraft.core.formatting import few
from regraft.graft.names import is_computed_buffer, without_wrappers
from regraft.train.checkpointing.states import identity

State = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Fit:
    """Which of a checkpoint's tensors match a model's by name and shape, and which are missing or left over."""

    matched: State  # The matching tensors, under the model's own names.
    total: int
    size_mismatch: list[str]
    missing: list[str]
    unexpected: list[str]

    @property
    def flaws(self) -> str:
        lists = {"another shape": self.size_mismatch, "missing": self.missing, "not in the model": self.unexpected}
        return "; ".join(f"{label}: {few(names)}" for label, names in lists.items() if names)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """Returns the model without its DDP, DataParallel or torch.compile wrappers."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return unwrapped(model.module)
    return unwrapped(inner) if (inner := getattr(model, "_orig_mod", None)) is not None else model


def read_state(path: Path, *, allow_unsafe: bool = False) -> State:
    """Returns the tensors in a file or a checkpoint. With `allow_unsafe`, a pickle may run its own code."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder. Check the path.")
    try:
        tensors = (open_weights(path) if path.is_file() else open_model(path)).tensors
    except NeedsCodeError:
        file = path if path.is_file() else find_entry_file(path)
        if not allow_unsafe or file is None:
            raise
        return _unpickled(file)
    return {name: _as_torch(tensor) for name, tensor in tensors.items()}


def _as_torch(tensor: Tensor) -> torch.Tensor:
    result = torch.empty(tensor.count, dtype=getattr(torch, tensor.dtype.torch_name))
    tensor.read_into(0, result.view(torch.uint8).numpy().data)
    return result.reshape(tensor.shape)


def _unpickled(file: Path) -> State:
    content = torch.load(file, map_location="cpu", weights_only=False)
    while not isinstance(content, dict) or any(
        isinstance(content.get(key), dict | torch.nn.Module) for key in NESTING_KEYS
    ):
        if isinstance(content, dict):
            content = next(content[key] for key in NESTING_KEYS if isinstance(content.get(key), dict | torch.nn.Module))
        elif isinstance(content, torch.nn.Module):
            content = content.state_dict()
        else:
            raise InputError(f"{file}: holds no state dict. Is it the right file?")
    return {name: value for name, value in content.items() if isinstance(value, torch.Tensor)}


def fit(stored: State, model: torch.nn.Module) -> Fit:
    """Matches stored tensors to a model's tensors by name and shape. A tied tensor is found under either name."""
    own = {name: tensor for name, tensor in model.state_dict().items() if isinstance(tensor, torch.Tensor)}
    wanted = {without_wrappers(name): name for name in own}
    stored = {without_wrappers(name): tensor for name, tensor in stored.items()}
    if stored.keys() - wanted.keys() and wanted.keys() - stored.keys():
        stored = _in_memory_names(stored, model)
    found = {wanted[name]: tensor for name, tensor in stored.items() if name in wanted}
    ties = {identity(own[name]): tensor for name, tensor in found.items() if not own[name].is_meta}
    found = {name: ties[identity(tensor)] for name, tensor in own.items() if identity(tensor) in ties} | found
    mismatched = [name for name, tensor in found.items() if tensor.shape != own[name].shape]
    return Fit(
        matched={name: tensor for name, tensor in found.items() if name not in mismatched},
        total=len(own),
        size_mismatch=mismatched,
        missing=[name for name in own if name not in found],
        unexpected=[name for name in stored if name not in wanted and not is_computed_buffer(name)],
    )


def _in_memory_names(stored: State, model: Any) -> State:
    """Returns stored tensors under the names that the model has in memory.

    transformers saves fused experts one by one, and only its own loader joins them again.
    """
    if not hasattr(model, "base_model_prefix"):
        return stored
    try:
        with torch.random.fork_rng(devices=[]):  # The loader fills missing tensors with random values.
            reloaded, loading = type(model).from_pretrained(
                None,
                config=model.config,
                state_dict=dict(stored),
                dtype=model.dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except (RuntimeError, ValueError):  # The names then stay unmatched, and are reported.
        return stored
    loaded = {name: tensor for name, tensor in reloaded.state_dict().items() if name not in loading["missing_keys"]}
    others = {name: torch.empty(shape, device="meta") for name, shape, _ in loading["mismatched_keys"]}
    return loaded | others | {name: torch.empty(0) for name in loading["unexpected_keys"]}

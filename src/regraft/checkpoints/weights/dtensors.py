"""Reads a state dict that each rank saved by itself with `torch.save`, with its own part of each DTensor."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from regraft.checkpoints.weights.pickles import Inert, read_torch_file
from regraft.checkpoints.weights.samples import are_equal
from regraft.checkpoints.weights.tensors import SourceFile, Tensor, Tensors
from regraft.checkpoints.weights.views import Concatenation
from regraft.core.errors import InputError


def read_ranks(paths: Sequence[Path], *, read_once: bool = False) -> Tensors:
    """Returns the whole tensors, joined from the ranks' files. `paths` must be in the order of the ranks."""
    files = [SourceFile(path) for path in paths]
    for file in files if read_once else ():
        file.read_once()
    ranks = [read_torch_file(file, stand_ins=True) for file in files]
    for path, rank in zip(paths, ranks, strict=True):
        if not isinstance(rank, dict) or rank.keys() != ranks[0].keys():
            raise InputError(
                f"{path}: does not hold the tensors that {paths[0].name} does. Are both files from the same checkpoint?"
            )
    tensors = {}
    for name in ranks[0]:
        try:
            tensors[name] = _whole([rank[name] for rank in ranks])
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{paths[0]}: the ranks' parts of {name} do not make one tensor ({error}). regraft reads FSDP and "
                "HSDP. Gather others with the trainer's own tools."
            ) from None
    return tensors


def _whole(parts: list[Any]) -> Tensor:
    if all(isinstance(part, Tensor) for part in parts):  # A buffer, which every rank has whole.
        if not all(are_equal(parts[0], part) for part in parts[1:]):
            raise ValueError("it is not a DTensor, and differs between the ranks")
        return parts[0]  # type: ignore[no-any-return]
    shape, placements = tuple(parts[0].arguments[2]), parts[0].state["_spec"].state["placements"]
    *outer, last = (placement.name.rpartition(".")[2] for placement in placements)
    if {*outer} - {"Replicate"} or last not in ("Replicate", "Shard"):
        raise ValueError(f"it is placed as {', '.join([*outer, last])}")
    held: list[Tensor] = [part.state["_local_tensor"] for part in parts]
    if last == "Replicate":
        whole = held[0]
    else:
        axis, chosen, reached = _axis(placements[-1]) % len(shape), [], 0
        for part in (local for local in held if local.count):  # The ranks after the first group hold copies.
            if reached < shape[axis]:
                chosen.append(part)
                reached += part.shape[axis]
        if len({(part.dtype, part.shape[:axis], part.shape[axis + 1 :]) for part in chosen}) != 1:
            raise ValueError("the parts differ in dtype or width")
        whole = Concatenation(chosen, axis, (*chosen[0].shape[:axis], reached, *chosen[0].shape[axis + 1 :]))
    if whole.shape != shape:
        raise ValueError("the parts do not cover the tensor")
    return whole


def _axis(shard: Inert) -> int:
    return int(shard.state["dim"] if isinstance(shard.state, dict) else shard.arguments[0])

"""A state dict that each rank saved by itself with `torch.save`, with its own part of each DTensor."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from regraft.checkpoints.weights.pickles import Inert, read_torch_file
from regraft.checkpoints.weights.samples import are_equal
from regraft.checkpoints.weights.tensors import SourceFile, Tensor, Tensors
from regraft.checkpoints.weights.views import Concatenation
from regraft.core.errors import InputError


def read_ranks(paths: Sequence[Path], *, read_once: bool = False) -> Tensors:
    """`paths` are in the order of the ranks."""
    files = [SourceFile(path) for path in paths]
    for file in files if read_once else ():
        file.read_once()
    ranks = [read_torch_file(file, stand_ins=True) for file in files]
    for path, rank in zip(paths, ranks, strict=True):
        if not isinstance(rank, dict) or rank.keys() != ranks[0].keys():
            raise InputError(f"{path}: does not hold the tensors that {paths[0].name} does. Are they of one save?")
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
    if all(isinstance(each, Tensor) for each in parts):  # A buffer, which every rank has whole.
        if not all(are_equal(parts[0], each) for each in parts[1:]):
            raise ValueError("it is no DTensor, and differs between them")
        return parts[0]  # type: ignore[no-any-return]
    shape, placements = tuple(parts[0].arguments[2]), parts[0].state["_spec"].state["placements"]
    *outer, last = (each.name.rpartition(".")[2] for each in placements)
    if {*outer} - {"Replicate"} or last not in ("Replicate", "Shard"):
        raise ValueError(f"it is placed as {', '.join([*outer, last])}")
    held: list[Tensor] = [each.state["_local_tensor"] for each in parts]
    if last == "Replicate":
        whole = held[0]
    else:
        axis, chosen, reached = _axis(placements[-1]) % len(shape), [], 0
        for part in (each for each in held if each.count):  # The ranks after the first group hold copies.
            if reached < shape[axis]:
                chosen.append(part)
                reached += part.shape[axis]
        if len({(each.dtype, each.shape[:axis], each.shape[axis + 1 :]) for each in chosen}) != 1:
            raise ValueError("they differ in dtype or width")
        whole = Concatenation(chosen, axis, (*chosen[0].shape[:axis], reached, *chosen[0].shape[axis + 1 :]))
    if whole.shape != shape:
        raise ValueError("they do not cover it")
    return whole


def _axis(shard: Inert) -> int:
    return int(shard.state["dim"] if isinstance(shard.state, dict) else shard.arguments[0])

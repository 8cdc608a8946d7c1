"""Joins small tensors that are written one after another into one long tensor, which is computed in one go.

In a model with thousands of experts, a function call for each tensor would take longer than the arithmetic.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice, zip_longest

from regraft.checkpoints.weights.compute import CHUNK_VALUES
from regraft.checkpoints.weights.recipe import OutputTensor
from regraft.checkpoints.weights.tensors import StoredTensor, Tensor
from regraft.checkpoints.weights.views import joined

_MOST_JOINED = 1024  # The limit keeps tensors that are generated on demand from all being in memory at once.


def fused(tensors: Iterable[OutputTensor], *, with_members: bool = False) -> Iterator[OutputTensor]:
    """Yields tensors that give the same bytes as `tensors`, with runs of small tensors joined into one."""
    for kind, group in groupby(tensors, _kind):
        if kind is None:
            yield from group
            continue
        while members := list(islice(group, _MOST_JOINED)):
            inputs = tuple(map(_end_to_end, zip(*[member.spans[0].inputs for member in members], strict=True)))
            first, count = members[0].spans[0], inputs[0].count
            spans = (first._replace(stop=count, inputs=inputs),)
            yield members[0]._replace(shape=(count,), spans=spans, members=tuple(members) if with_members else ())


def _kind(tensor: OutputTensor) -> object:
    """Returns a key that is equal for small tensors with the same formula, scales and dtypes, which can be joined.

    Returns None for a tensor that is large, has different formulas for different ranges, or uses only part of an input.
    """
    if len(tensor.spans) != 1:
        return None
    _, count, formula, inputs, *weights = tensor.spans[0]
    dtypes = [source.dtype for source in inputs if source.count == count]
    return (tensor.dtype, formula, weights, dtypes) if count < CHUNK_VALUES and len(dtypes) == len(inputs) else None


def _end_to_end(parts: Sequence[Tensor]) -> Tensor:
    """Returns `parts` as one vector. Parts that lie side by side in a file are read in a single call."""
    dtype, runs, start = parts[0].dtype, [], 0
    for stop, (part, following) in enumerate(zip_longest(parts, parts[1:]), 1):
        is_followed = (
            type(part) is StoredTensor
            and type(following) is StoredTensor
            and following.file is part.file
            and following.offset == part.offset + part.count * dtype.size
        )
        if not is_followed:
            first, count = parts[start], sum([piece.count for piece in parts[start:stop]])
            runs.append(
                StoredTensor(dtype, (count,), first.file, first.offset) if type(first) is StoredTensor else first
            )
            start = stop
    return joined(runs)

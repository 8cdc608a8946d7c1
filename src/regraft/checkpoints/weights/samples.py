"""Reads a few of a tensor's values as Python floats.

It avoids numpy, whose import takes longer than planning a graft.
"""

import struct
from collections.abc import Sequence

from regraft.checkpoints.weights.dtypes import BF16, F16, F32, F64
from regraft.checkpoints.weights.tensors import Tensor

_STRUCT_CODES = {BF16: "f", F16: "e", F32: "f", F64: "d"}
_COMPARED_AT_ONCE = 1 << 20


def values(tensor: Tensor, start: int, count: int) -> Sequence[float]:
    raw = tensor.read(start, count)
    if tensor.dtype == BF16:
        halves, raw = raw, bytearray(4 * count)
        raw[2::4], raw[3::4] = halves[0::2], halves[1::2]
    return struct.unpack(f"<{count}{_STRUCT_CODES[tensor.dtype]}", raw)


def windows(count: int, size: int, number: int = 3) -> list[tuple[int, int]]:
    """Returns where to sample a tensor of `count` values, as the start and the length of each range to read.

    There are `number` ranges of `size` values, spread evenly. If the tensor is too small for that, one range covers it
    all.
    """
    if count <= size * number:
        return [(0, count)]
    return [((count - size) * index // (number - 1), size) for index in range(number)]


def sample(tensor: Tensor, count: int, size: int = 256) -> list[float]:
    """Returns a sample of a tensor's values: three ranges of `size` values, spread over its first `count` values.

    The same `count` picks the same places in any tensor.
    """
    return [value for start, length in windows(count, size) for value in values(tensor, start, length)]


def look_alike(first: Tensor, second: Tensor) -> bool:
    """True if two tensors have the same shape and agree in a small sample of their values."""
    return first.shape == second.shape and sample(first, first.count) == sample(second, second.count)


def are_equal(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    runs = ((start, min(_COMPARED_AT_ONCE, first.count - start)) for start in range(0, first.count, _COMPARED_AT_ONCE))
    return all(first.read(*run) == second.read(*run) for run in runs)

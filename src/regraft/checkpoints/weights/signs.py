"""Samples the signs of the values in a graft's input tensors, from the buffers that the graft reads anyway.

The signs show whether a checkpoint's matrix was trained from the base model's: training flips few signs, while two
unrelated matrices differ in half of their signs.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from regraft.checkpoints.weights.recipe import OutputTensor, Span
from regraft.checkpoints.weights.tensors import Tensor

_SAMPLED = 512
_SIGN_OF_TOP_BYTE = b"0" * 128 + b"1" * 128


class Signs(NamedTuple):
    """A sample of a tensor's signs, as two bit sets. Bit n describes the value at flat index n * stride."""

    negative: int = 0
    seen: int = 0


def stride_for(count: int) -> int:
    """Returns the distance between the values whose signs are sampled in a tensor of `count` values.

    The distance is odd, so that the sample does not stay in one column.
    """
    return max(count // _SAMPLED, 1) | 1


def read_signs(tensor: Tensor, stride: int) -> Signs:
    """Reads the sign of every `stride`-th value of a tensor, for a tensor that grafting does not read anyway."""
    top_bytes = bytes(tensor.read(place, 1)[-1] for place in range(0, tensor.count, stride))
    return Signs(_bits(top_bytes), (1 << len(top_bytes)) - 1)


class SignCollector:
    """Samples the signs of the input tensors' values while a graft or a residual is written. Threads may share it.

    `watched` maps the name of a tensor that is written to the distance between sampled values, and to the input tensors
    whose signs are wanted.
    """

    def __init__(self, watched: Mapping[str, tuple[int, Sequence[Tensor]]]) -> None:
        self._watched, self._pieces = watched, list[tuple[str, int, int, int, int]]()
        self._starts: dict[str, list[int]] = {}

    def __call__(self, output: OutputTensor, span: Span, first: int, inputs: Sequence[memoryview]) -> None:
        stop = first + len(inputs[0]) // span.inputs[0].dtype.size
        if not output.members:
            self._take(output.name, span, first, stop, -first, inputs)
            return
        if (starts := self._starts.get(output.name)) is None:
            starts = self._starts[output.name] = [0, *accumulate(joined.spans[0].stop for joined in output.members)]
        for index in range(bisect_right(starts, first) - 1, bisect_right(starts, stop - 1)):
            member, start = output.members[index], starts[index]
            within = max(first - start, 0), min(stop, starts[index + 1]) - start
            self._take(member.name, member.spans[0], *within, start - first, inputs)

    def collected(self) -> dict[tuple[str, int], Signs]:
        """Returns which of the sampled input values were negative.

        The key is the name of the tensor that was written, and the place of the input among those watched for it.
        """
        found: dict[tuple[str, int], Signs] = {}
        while self._pieces:
            name, slot, number, count, bits = self._pieces.pop()
            negative, seen = found.get((name, slot), (0, 0))
            found[name, slot] = Signs(negative | bits << number, seen | ((1 << count) - 1) << number)
        return found

    def _take(self, name: str, span: Span, first: int, stop: int, shift: int, inputs: Sequence[memoryview]) -> None:
        """Samples the signs of the watched inputs of the tensor `name`, between the flat indices `first` and `stop`.

        A value lies in the buffers `inputs` at its flat index plus `shift`.
        """
        stride, tensors = self._watched.get(name, (1, ()))
        number = -(-first // stride)
        for slot, tensor in enumerate(tensors if number * stride < stop else ()):
            if tensor in span.inputs:
                size, buffer = tensor.dtype.size, inputs[span.inputs.index(tensor)]
                top_bytes = buffer[(number * stride + shift + 1) * size - 1 : (stop + shift) * size : stride * size]
                self._pieces.append((name, slot, number, len(top_bytes), _bits(top_bytes.tobytes())))


def _bits(top_bytes: bytes) -> int:
    return int(top_bytes.translate(_SIGN_OF_TOP_BYTE)[::-1], 2)

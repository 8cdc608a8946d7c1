"""Tensors that rearrange the values of other tensors, without holding those values."""

import math
from bisect import bisect_right
from collections.abc import Container, Sequence
from itertools import accumulate

from regraft.checkpoints.weights.tensors import Shape, Tensor

_SHORTEST_RUN = 256  # Below this many adjacent values, one read for each run is slower than gathering.
_GATHER_WINDOW = 1 << 20


class StridedView(Tensor):
    """A slice or a transpose, as torch describes it: an offset and strides into the flat values of `source`."""

    def __init__(self, source: Tensor, offset: int, shape: Shape, strides: Shape) -> None:
        super().__init__(source.dtype, shape, source.origin)
        self.source, self._offset = source, offset
        # The axes are listed innermost first. The leading axes whose values are adjacent make up one run.
        self._axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1][::-1]
        self._run = 1
        while self._axes and self._axes[0][1] == self._run:
            self._run *= self._axes.pop(0)[0]

    def read_into(self, start: int, buffer: memoryview) -> None:
        if self._axes and self._run < _SHORTEST_RUN and buffer:
            self._gather(start, buffer)
            return
        while buffer:
            position, adjacent = self.place_of(start)
            piece = buffer[: adjacent * self.dtype.size]
            self.source.read_into(position, piece)
            buffer, start = buffer[len(piece) :], start + len(piece) // self.dtype.size

    def place_of(self, start: int) -> tuple[int, int]:
        """Returns where flat index `start` lies in `source`, and how many values from there are adjacent in both."""
        outer, within = divmod(start, self._run)
        position = self._offset + within
        for size, stride in self._axes:
            outer, index = divmod(outer, size)
            position += index * stride
        return position, self._run - within

    def _gather(self, start: int, buffer: memoryview) -> None:
        import numpy as np

        words = np.dtype(f"u{self.dtype.size}")
        out = np.frombuffer(buffer, words)
        outer, positions = np.divmod(np.arange(start, start + len(out)), self._run)
        positions += self._offset
        for size, stride in self._axes:
            outer, index = np.divmod(outer, size)
            positions += index * stride
        order = np.argsort(positions, kind="stable")
        positions = positions[order]
        done = 0
        while done < len(out):
            first = int(positions[done])
            stop = int(np.searchsorted(positions, first + _GATHER_WINDOW))
            window = np.frombuffer(self.source.read(first, int(positions[stop - 1]) - first + 1), words)
            out[order[done:stop]] = window[positions[done:stop] - first]
            done = stop


class Concatenation(Tensor):
    """A tensor made of `parts` joined along `axis`. The parts must share a dtype."""

    def __init__(self, parts: Sequence[Tensor], axis: int, shape: Shape) -> None:
        super().__init__(parts[0].dtype, shape, parts[0].origin)
        self._parts = parts
        self._starts = [0, *accumulate(math.prod(part.shape[axis:]) for part in parts)]

    def read_into(self, start: int, buffer: memoryview) -> None:
        while buffer:
            outer, within = divmod(start, self._starts[-1])
            index = bisect_right(self._starts, within) - 1
            first, stop = self._starts[index : index + 2]
            piece = buffer[: (stop - within) * self.dtype.size]
            self._parts[index].read_into(outer * (stop - first) + within - first, piece)
            buffer, start = buffer[len(piece) :], start + len(piece) // self.dtype.size


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Returns a one-dimensional tensor that reads the values of the tensors `parts`, flattened, one after another.

    No values are copied. Raises ValueError if the parts differ in dtype.
    """
    if len({part.dtype for part in parts}) != 1:
        raise ValueError(
            "its shards store one tensor in different dtypes, so they cannot be joined. Save the checkpoint again"
        )
    return Concatenation(parts, 0, (sum(part.count for part in parts),))


def part_of(source: Tensor, offset: int, shape: Shape) -> Tensor:
    """Returns the values of `source` from flat index `offset` on, as a tensor of `shape`."""
    if offset + math.prod(shape) > source.count:
        raise ValueError("a tensor reaches past the end of its data")
    return StridedView(source, offset, tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


def unstacked(tensor: Tensor) -> list[Tensor]:
    """Returns the slices of a tensor along its first axis."""
    size = tensor.count // tensor.shape[0]
    return [part_of(tensor, index * size, tensor.shape[1:]) for index in range(tensor.shape[0])]


def query_key_value(fused: Tensor, heads: int, groups: int) -> list[Tensor]:
    """Splits an attention layer's fused QKV weight matrix into its query, key and value matrices.

    In the fused matrix, each group of heads has the rows of its queries, then of its key, then of its value.
    """
    head, queries, width = fused.count // (heads + 2 * groups), heads // groups, fused.shape[1]
    if fused.shape[0] % (heads + 2 * groups):
        raise ValueError("its rows are not those of whole heads")
    places = ((0, queries), (queries, 1), (queries + 1, 1))
    rows = (StridedView(fused, at * head, (groups, count * head), ((queries + 2) * head, 1)) for at, count in places)
    return [part_of(part, 0, (part.count // width, width)) for part in rows]


class Unshuffled(Tensor):
    """A matrix in which each group of `rows` rows is reordered: the even rows first, and then the odd rows."""

    def __init__(self, source: Tensor, rows: int) -> None:
        super().__init__(source.dtype, source.shape, source.origin)
        if rows % 2 or source.shape[0] % rows:
            raise ValueError("its rows are not those of whole heads")
        self._source, self._rows, self._width = source, rows, source.shape[1]

    def read_into(self, start: int, buffer: memoryview) -> None:
        """Fills `buffer` with the reordered matrix's values from flat index `start` on.

        The wanted rows are every second row of the source. They are read together with the rows between them, which is
        faster than one read for each row.
        """
        size, half = self.dtype.size, self._rows // 2
        row_bytes = self._width * size
        while buffer:
            row, column = divmod(start, self._width)
            head, (parity, within) = row // self._rows, divmod(row % self._rows, half)
            count = min(half - within, -(-(column * size + len(buffer)) // row_bytes))
            first = head * self._rows + 2 * within + parity
            both = memoryview(self._source.read(first * self._width, (2 * count - 1) * self._width))
            for index in range(count):
                piece = both[2 * index * row_bytes + column * size : (2 * index + 1) * row_bytes][: len(buffer)]
                buffer[: len(piece)] = piece
                buffer, start, column = buffer[len(piece) :], start + len(piece) // size, 0


def place_in(view: Tensor, tensors: Container[Tensor]) -> tuple[Tensor, int] | None:
    """Returns the tensor among `tensors` of which `view` is a contiguous slice, and the flat index where it starts.

    Returns None if `view` is no contiguous slice of any of them.
    """
    start, count = 0, view.count
    while view not in tensors:
        if not isinstance(view, StridedView) or not count:
            return None
        start, adjacent = view.place_of(start)
        if adjacent < count:
            return None
        view = view.source
    return view, start


class Zeros(Tensor):
    def read_into(self, start: int, buffer: memoryview) -> None:
        buffer[:] = bytes(len(buffer))

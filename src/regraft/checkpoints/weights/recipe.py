"""Describes how each tensor to be written, such as a graft's, is computed from input tensors.

Planning a graft produces these descriptions, and a kernel does the arithmetic that they describe.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import NamedTuple, Protocol

from regraft.checkpoints.weights.dtypes import BY_NAME, DType
from regraft.checkpoints.weights.tensors import Shape, Tensor

_AS_INTEGERS = {name: dtype._replace(floating=False) for name, dtype in BY_NAME.items()}


class Formula(Enum):
    """The arithmetic that computes a range of a tensor's values from the input tensors a, b and c and the scale s.

    Every formula is computed in fp32 and in the order shown, with no fused multiply-add, then rounded once to nearest
    even.
    """

    COPY = "a"
    ADD = "a + s * b"
    PAIR = "(a - b) + c"
    SCALED_PAIR = "(a - b) + (s * c + (1 - s) * b)"
    BLEND = "a + (the span's terms, summed from the first to the last)"


class Term(NamedTuple):
    """One term of a blend's sum: `weight * (x - y)`, or `weight * x`. x and y are indices into `Span.inputs`."""

    weight: float
    x: int
    y: int | None = None


class Span(NamedTuple):
    """A range of a tensor that is being written, with the formula and the input tensors that give its values.

    The range runs from flat index `start` to `stop`. Each value is computed from the values at the same index in the
    inputs.
    """

    start: int
    stop: int
    formula: Formula
    inputs: tuple[Tensor, ...]
    scale: float = 1.0
    terms: tuple[Term, ...] = ()


Change = tuple[float, Tensor, Tensor | None]  # A Term with the tensors themselves in place of their indices.


def blended(start: int, stop: int, origin: Tensor, changes: Iterable[Change]) -> Span:
    """Returns the `Span` that computes `origin` plus the sum of `changes`, for the values from `start` to `stop`.

    A change (weight, x, y) stands for `weight * (x - y)`, or `weight * x` if y is None. Each tensor is read only once.
    The changes are summed before they are added to `origin`, because they are small beside it.
    """
    places = {origin: 0}

    def place(tensor: Tensor) -> int:
        return places.setdefault(tensor, len(places))

    effective = [(weight, x, y) for weight, x, y in changes if weight and x is not y]
    terms = tuple([Term(weight, place(x), place(y) if y else None) for weight, x, y in effective])
    return Span(start, stop, Formula.BLEND if terms else Formula.COPY, tuple(places), terms=terms)


def changes_in(span: Span) -> list[Change]:
    return [(weight, span.inputs[x], None if y is None else span.inputs[y]) for weight, x, y in span.terms]


class OutputTensor(NamedTuple):
    """One tensor to be written, such as a graft's, with the formula and the inputs for each range of its values."""

    name: str
    dtype: DType
    shape: Shape
    spans: tuple[Span, ...]  # The spans are in order, and cover every value.
    members: tuple["OutputTensor", ...] = ()  # The small tensors that were joined into this one, if any.

    @property
    def size(self) -> int:
        return self.spans[-1].stop * self.dtype.size if self.spans else 0


def verbatim(name: str, tensor: Tensor) -> OutputTensor:
    """Returns the description of a tensor to be written that is a byte-for-byte copy of `tensor`.

    Its dtype is marked as not floating-point, so that its values are neither converted nor checked for NaN.
    """
    return OutputTensor(
        name, _AS_INTEGERS[tensor.dtype.name], tensor.shape, (Span(0, tensor.count, Formula.COPY, (tensor,)),)
    )


# Called with an output tensor, a span, a flat index, and the inputs' raw values from that index on, as they are read.
Observer = Callable[[OutputTensor, Span, int, Sequence[memoryview]], None]


class Kernel(Protocol):
    def __call__(self, span: Span, inputs: Sequence[memoryview], dtype: DType, out: memoryview) -> bool:
        """Applies the span's formula to the buffers `inputs`, into `out`. False if a result is NaN or infinite."""

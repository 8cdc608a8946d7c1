"""Describes the blend B + d·(mean(C) − B) + s·R + Σ sₖ·Rₖ for any range of one tensor's values.

B is the base, C the checkpoints, d the domain scale, R the residual, s its scale, and Rₖ the further residuals.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from regraft.checkpoints.weights.recipe import Change, Formula, Span, blended, changes_in
from regraft.checkpoints.weights.tensors import Tensor, Tensors
from regraft.graft.names import is_vocabulary
from regraft.graft.options import GraftOptions, kind_of

# Below this domain scale, the graft's rounding outweighs the training, so the base predicts the checkpoint better.
_LEAST_DOMAIN_SCALE = 0.01


class Blend:
    """Builds the formula and the inputs, as `Span`s, for each range of a tensor in a graft or a blend.

    A term of the blend is left out where one of its inputs lacks the tensor or the row. `base_rows` has, by role, the
    vocabulary size of each stored residual's base. A residual's rows past that size hold a model's own values, not
    differences.
    """

    def __init__(
        self, options: GraftOptions, operands: Mapping[str, Tensors], base_rows: Mapping[str, int | None]
    ) -> None:
        self._domain_scale, self._plus = options.domain_scale, options.plus_by_role
        self._operands, self._base_rows = operands, base_rows
        self._averaged = [tensors for role, tensors in operands.items() if kind_of(role) == "checkpoint"]
        self._is_plain = not (self._averaged or options.is_blend)

    def mean(self, name: str, start: int, stop: int, ours: Tensor) -> Span:
        """Returns the `Span` that averages the checkpoints' values of tensor `name`, and adds no residual to them."""
        return blended(start, stop, ours, self._training(name, ours, ours))

    def grafted(
        self, name: str, start: int, stop: int, ours: Tensor, residual: Sequence[Tensor], scale: float
    ) -> list[Span]:
        """Returns the spans that graft the values from `start` to `stop` of the checkpoint's tensor `ours`.

        `residual` holds the stored residual's tensor, or the base's and the instruct model's tensors, or nothing.
        """
        if self._is_plain and residual:
            formula = Formula.ADD if len(residual) == 1 else Formula.PAIR if scale == 1 else Formula.SCALED_PAIR
            return [Span(start, stop, formula, (ours, *residual), scale)]
        base = self._operands.get("base", {}).get(name)
        base = base if base and base.dtype.floating else None
        main = [as_change(scale, residual)] if residual else []
        further = list(self._further(name, base))
        ends = [end for _, end in further] + [base.count if base else 0]
        spans = []
        for first, last in pairwise(sorted({start, stop, *(end for end in ends if start < end < stop)})):
            origin = base if base and last <= base.count and self._domain_scale != 1 else ours
            changes = [*self._training(name, ours, origin), *main, *(change for change, end in further if last <= end)]
            spans.append(blended(first, last, origin, changes))
        return spans or [Span(start, stop, Formula.COPY, (ours,))]

    def unused_rows(self, name: str, spans: Sequence[Span]) -> list[str]:
        """Returns the roles of the extra (`plus`) residuals whose last rows of tensor `name` the graft leaves out."""
        used = {tensor: span.stop for span in spans for tensor in span.inputs}
        theirs = {role: self._operands[role].get(name) for role in self._plus}
        return [role for role, tensor in theirs.items() if tensor and 0 < used.get(tensor, 0) < tensor.count]

    def _training(self, name: str, ours: Tensor, origin: Tensor) -> list[Change]:
        """Returns the weighted differences that, added to `origin`, give the mean of the checkpoints' tensor `name`.

        `origin` is the first checkpoint's tensor, `ours`, or the base model's. If it is the base model's, the
        differences are multiplied by the domain scale, so that only that share of the training is kept.
        """
        checkpoints = [ours, *(tensors[name] for tensors in self._averaged if name in tensors)]
        share = 1 if origin is ours else self._domain_scale
        return [(share / len(checkpoints), checkpoint, origin) for checkpoint in checkpoints]

    def _further(self, name: str, base: Tensor | None) -> Iterator[tuple[Change, int]]:
        """Yields the term that each extra (`plus`) residual adds to tensor `name`, and the flat index where it ends."""
        for role, plus in self._plus.items():
            if (theirs := self._operands[role].get(name)) is None or not theirs.count:
                continue
            if plus.kind == "residual":
                rows = self._base_rows.get(role) if is_vocabulary(name) and theirs.shape else None
                end = min(theirs.count, rows * theirs.count // theirs.shape[0]) if rows else theirs.count
                yield (plus.scale, theirs, None), end
            elif base:
                yield (plus.scale, theirs, base), min(theirs.count, base.count)


def as_change(scale: float, residual: Sequence[Tensor]) -> Change:
    """Returns the term (weight, x, y) that adds the residual to one tensor, at `scale`.

    `residual` holds either the stored residual's tensor, or the base model's and the instruct model's tensors.
    """
    return scale, residual[-1], residual[0] if residual[1:] else None


def undone(span: Span, ours: Tensor) -> list[Change]:
    """Returns the weighted terms that, added to a blend's values, approximately give back the checkpoint's values.

    `span` says how the blend was computed from the checkpoint's tensor `ours`. In the returned terms, `ours` stands for
    the blended tensor.
    """
    changes = changes_in(span)
    domain_scale, base = next(((weight, y) for weight, x, y in changes if x is ours), (1.0, None))
    if abs(domain_scale) < _LEAST_DOMAIN_SCALE:
        domain_scale = 1.0
    stretch = [(1 / domain_scale - 1, ours, base)] if domain_scale != 1 else []
    return [*stretch, *((-weight / domain_scale, x, y) for weight, x, y in changes if x is not ours)]

"""Does a graft's arithmetic in numpy. It shares no code with the LLVM and torch kernels, so it can check them."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from regraft.checkpoints.weights.dtypes import BF16, DType
from regraft.checkpoints.weights.recipe import Formula, Span, Term

_STEP = 1 << 17  # With this many values at a time, the temporary arrays stay in the CPU's cache.


class NumpyKernel:
    """Applies a graft's formula to buffers in numpy. Unlike the other kernels, it does not report NaN or infinity."""

    def __init__(self) -> None:
        self._local = threading.local()

    def __call__(self, span: Span, inputs: Sequence[memoryview], dtype: DType, out: memoryview) -> bool:
        if not hasattr(self._local, "floats"):
            self._local.floats = np.empty((4, _STEP), np.float32)
        stored = [_as_array(buffer, tensor.dtype) for buffer, tensor in zip(inputs, span.inputs, strict=True)]
        results = _as_array(out, dtype)
        with np.errstate(all="ignore"):
            for start in range(0, len(results), _STEP):
                result = results[start : start + _STEP]
                a, b, c, spare = self._local.floats[:, : len(result)]
                parts = [array[start : start + _STEP] for array in stored]
                if span.formula is Formula.BLEND:
                    _blend(span.terms, parts, a, b, c)
                else:
                    for part, floats in zip(parts, (a, b, c), strict=False):
                        _widen(part, floats)
                    _compute(span, a, b, c)
                _narrow(a, result, spare)
        return True


def _as_array(buffer: memoryview, dtype: DType) -> Any:
    """Returns a buffer as a numpy array. numpy has no bf16, so bf16 values become 16-bit words."""
    return np.frombuffer(buffer, np.uint16 if dtype == BF16 else dtype.torch_name)


def _widen(stored: Any, floats: Any) -> None:
    if stored.dtype == np.uint16:
        bits = floats.view(np.uint32)
        bits[:] = stored
        bits <<= 16
    else:
        floats[:] = stored


def _compute(span: Span, a: Any, b: Any, c: Any) -> None:
    """Applies the span's formula, such as `a + scale * b`, to the input arrays, and leaves the result in `a`."""
    scale = np.float32(span.scale)
    match span.formula:
        case Formula.ADD if scale == -1:
            a -= b
        case Formula.ADD:
            b *= scale
            a += b
        case Formula.PAIR:
            a -= b
            a += c
        case Formula.SCALED_PAIR:
            a -= b
            c *= scale
            b *= np.float32(1 - span.scale)
            c += b
            a += c


def _blend(terms: Sequence[Term], stored: Sequence[Any], total: Any, *spare: Any) -> None:
    """Computes the first input plus the weighted sum of a blend's `terms`, and leaves the result in `total`."""
    for number, (weight, x, y) in enumerate(terms):
        change = spare[0] if number else total
        _widen(stored[x], change)
        if y is not None:
            _widen(stored[y], spare[1])
            change -= spare[1]
        change *= np.float32(weight)
        if number:
            total += change
    _widen(stored[0], spare[0])
    total += spare[0]


def _narrow(floats: Any, result: Any, spare: Any) -> None:
    if result.dtype != np.uint16:
        result[:] = floats
        return
    bits, is_odd = floats.view(np.uint32), spare.view(np.uint32)
    np.right_shift(bits, 16, out=is_odd)
    is_odd &= 1
    bits += is_odd
    bits += 0x7FFF
    bits >>= 16
    result[:] = bits

"""Finds NaN and infinity in a model's values."""

import math
import re
from collections.abc import Mapping

from regraft.checkpoints.weights.blocks import BLOCK_BYTES
from regraft.checkpoints.weights.compute import scratch
from regraft.checkpoints.weights.dtypes import BF16, F16, F32, F64
from regraft.checkpoints.weights.samples import sample
from regraft.checkpoints.weights.tensors import Tensor

_EXPONENT_BITS = {BF16: 0x7F80, F16: 0x7C00, F32: 0x7F80 << 16, F64: 0x7FF0 << 48}
# Attention masks, and the running limits of quantisation observers, hold infinity on purpose.
_MAY_BE_INFINITE = re.compile(r"(mask\w*|(attn|attention)\.bias|(min|max)_val)$")
_SAMPLED_TENSORS, _SAMPLED_VALUES = 8, 16


def glance_for_divergence(tensors: Mapping[str, Tensor]) -> str | None:
    """Checks a small sample of a model's values, and returns the name of a tensor with NaN or infinity, or None.

    A sample is usually enough, because once training diverges, NaN soon spreads to every value.
    """
    names = _checked(tensors)
    for name in names[:: max(len(names) // _SAMPLED_TENSORS, 1)]:
        if not all(map(math.isfinite, sample(tensors[name], tensors[name].count, _SAMPLED_VALUES))):
            return name
    return None


def find_divergence(tensors: Mapping[str, Tensor]) -> str | None:
    """Reads every value, and returns the name of the first tensor with NaN or infinity, or None."""
    import numpy as np

    buffer = scratch(BLOCK_BYTES)
    for name in _checked(tensors):
        tensor = tensors[name]
        size, exponent = tensor.dtype.size, _EXPONENT_BITS[tensor.dtype]
        for start in range(0, tensor.count, BLOCK_BYTES // size):
            block = buffer[: (tensor.count - start) * size]
            tensor.read_into(start, block)
            words = np.frombuffer(block, f"<u{size}")
            words &= exponent
            if words.max() == exponent:
                return name
    return None


def _checked(tensors: Mapping[str, Tensor]) -> list[str]:
    return [
        name for name, tensor in tensors.items() if tensor.dtype in _EXPONENT_BITS and not _MAY_BE_INFINITE.search(name)
    ]

"""Converts FP8 weights to fp32, by multiplying them by their stored scales.

Other quantised weights are refused, because their raw values cannot be added to other weights.
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

from regraft.checkpoints.weights.dtypes import F8_E4M3, F32, DType
from regraft.checkpoints.weights.samples import values
from regraft.checkpoints.weights.tensors import Tensor
from regraft.core.errors import InputError

_PACKED_ENDINGS = (".qweight", ".qzeros", ".weight_packed", ".absmax", ".SCB", ".W_q", "_proj_blocks")
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_ACTIVATION_SCALES = (".input_scale", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale")


def widened(tensors: dict[str, Tensor], quantisation: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns `tensors` with each FP8 weight and its scales as one fp32 tensor. `quantisation` is from config.json."""
    result, any_fp8 = dict(tensors), False
    for name, tensor in tensors.items():
        is_packed = name.endswith(_PACKED_ENDINGS) or ".quant_state." in name
        if is_packed or (not tensor.dtype.floating and name.endswith("weight") and len(tensor.shape) > 1):
            raise InputError(
                f"{tensor.origin}: {name} is quantised to 4 or 8 bits, and cannot be added to other weights. "
                "Use the model's bf16, fp16 or fp32 weights."
            )
        if tensor.dtype.floating and tensor.dtype.size == 1:
            scale_name = next((name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in tensors), None)
            if scale_name is None:
                raise InputError(f"{tensor.origin}: {name} is FP8 and has no {name}_scale_inv. Use bf16 weights.")
            result[name] = _ScaledFp8(name, tensor, result.pop(scale_name), quantisation.get("weight_block_size"))
            any_fp8 = True
    if not any_fp8:
        return result
    return {name: tensor for name, tensor in result.items() if not name.endswith(_ACTIVATION_SCALES)}


class _ScaledFp8(Tensor):
    """An FP8 matrix times its scales. There is one scale for the whole matrix, for each row, or for each block."""

    def __init__(self, name: str, codes: Tensor, scales: Tensor, block: list[int] | None) -> None:
        super().__init__(F32, codes.shape, codes.origin)
        self._codes, self._scales = codes, scales
        grid = (*scales.shape, 1, 1)[:2]
        choices = [block] if block else []
        choices += [[size // cells for size, cells in zip(codes.shape, grid, strict=False)], [128, 128]]
        fitting = [
            sizes
            for sizes in choices
            if len(codes.shape) == len(sizes) == 2
            and all(sizes)
            and grid == (math.ceil(codes.shape[0] / sizes[0]), math.ceil(codes.shape[1] / sizes[1]))
        ]
        if not fitting or scales.dtype.size == 1 or not scales.dtype.floating:
            raise InputError(f"{codes.origin}: the scales of the FP8 tensor {name} do not fit it. Use bf16 weights.")
        self._block, self._grid_columns = fitting[0], grid[1]

    def read_into(self, start: int, buffer: memoryview) -> None:
        import numpy as np

        out = np.frombuffer(buffer, np.float32)
        if not len(out):
            return
        rows, columns = np.divmod(np.arange(start, start + len(out)), self.shape[1])
        cells = rows // self._block[0] * self._grid_columns + columns // self._block[1]
        first = int(cells.min())
        scales = np.array(values(self._scales, first, int(cells.max()) - first + 1), np.float32)
        codes = np.frombuffer(self._codes.read(start, len(out)), np.uint8)
        out[:] = np.array(_code_values(self._codes.dtype), np.float32)[codes] * scales[cells - first]


@cache
def _code_values(dtype: DType) -> list[float]:
    mantissa_bits, bias, first_special = (3, 7, 0x7F) if dtype == F8_E4M3 else (2, 15, 0x7C)
    positive = []
    for code in range(128):
        exponent, mantissa = divmod(code, 1 << mantissa_bits)
        significand = mantissa / (1 << mantissa_bits) + (exponent > 0)
        positive.append(math.nan if code >= first_special else math.ldexp(significand, max(exponent, 1) - bias))
    return positive + [-value for value in positive]

"""Measures how fast this machine's CPU runs a model. Importing this module imports torch."""

import math
import time
from collections.abc import Callable, Sequence

import torch

from regraft.core.hardware.cpu import has_fast_bf16
from regraft.core.hardware.memory import memory_limit
from regraft.train.estimates.cards import Card, Machine

# The system can take two seconds to spread torch's threads over the cores. For a toy model that does not matter.
_SECONDS, _SECONDS_FOR_A_TOY, _TOY = 4.0, 0.1, 1_000_000
_ROWS, _WIDTH = 384, 1024  # About the shape of a small model's products.
_STREAMED_BYTES = 1 << 27  # More than a processor's caches hold.
_UTILISATION = 0.55  # The share of one product's best speed that all of a model's products reach. Fitted to the demo.

_measured: dict[float, Machine] = {}


def this_cpu(parameters: int | None = None) -> Machine:
    """Returns the CPU as a machine with no GPU, measured long enough for a model of that many parameters."""
    seconds = _SECONDS_FOR_A_TOY if parameters is not None and parameters < _TOY else _SECONDS
    if seconds > max(_measured, default=0):
        _measured[seconds] = _measure(seconds)
    return _measured[max(_measured)]


def _measure(seconds: float) -> Machine:
    dtypes = [torch.float32, torch.bfloat16] if has_fast_bf16() else [torch.float32]
    streaming, *products = _fastest([torch.ones(_STREAMED_BYTES // 4).sum, *map(_product, dtypes)], seconds)
    in_fp32, *in_bf16 = (2 * _ROWS * _WIDTH**2 / took / 1e12 for took in products)
    tflops, bandwidth = in_bf16[0] if in_bf16 else in_fp32 / 4, _STREAMED_BYTES / streaming / 1e9
    return Machine(0, Card("cpu", memory_limit() >> 20, tflops, bandwidth, _UTILISATION, tflops_in_fp32=in_fp32))


def _product(dtype: torch.dtype) -> Callable[[], object]:
    rows, matrix = torch.ones(_ROWS, _WIDTH, dtype=dtype), torch.ones(_WIDTH, _WIDTH, dtype=dtype)
    return lambda: rows @ matrix.T


def _fastest(works: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """Calls the functions in turn for that long, and returns each one's shortest time, which load affects least."""
    shortest, end = [math.inf] * len(works), time.perf_counter() + seconds
    while time.perf_counter() < end or math.inf in shortest:
        for place, work in enumerate(works):
            started = time.perf_counter()
            work()
            shortest[place] = min(shortest[place], time.perf_counter() - started)
    return shortest

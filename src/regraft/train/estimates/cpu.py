"""Measures how fast this machine's CPU runs a model. Importing this module imports torch."""

import time
from collections.abc import Callable
from functools import cache

import torch

from regraft.core.hardware.cpu import has_fast_bf16
from regraft.core.hardware.memory import memory_limit
from regraft.train.estimates.cards import Card, Machine

_SECONDS_EACH = 0.25
_ROWS, _WIDTH = 384, 1024  # About the shape of a small model's products.
_STREAMED_BYTES = 1 << 27  # More than a processor's caches hold.
_UTILISATION = 0.7  # The share of one product's speed that all of a model's products reach. Fitted to the demo.


@cache
def this_cpu() -> Machine:
    """Returns the CPU as a machine with no GPU, with the speeds that it shows in about a second."""
    in_fp32 = _tflops(torch.float32)
    in_bf16 = _tflops(torch.bfloat16) if has_fast_bf16() else in_fp32 / 4
    values = torch.ones(_STREAMED_BYTES // 4)
    bandwidth = _STREAMED_BYTES / _fastest(values.sum) / 1e9
    return Machine(0, Card("cpu", memory_limit() >> 20, in_bf16, bandwidth, _UTILISATION, tflops_in_fp32=in_fp32))


def _tflops(dtype: torch.dtype) -> float:
    rows, matrix = torch.ones(_ROWS, _WIDTH, dtype=dtype), torch.ones(_WIDTH, _WIDTH, dtype=dtype)
    return 2 * _ROWS * _WIDTH**2 / _fastest(lambda: rows @ matrix.T) / 1e12


def _fastest(work: Callable[[], object]) -> float:
    """Returns the seconds of the fastest of many calls, which other programs on the machine affect least."""
    times, end = list[float](), time.perf_counter() + _SECONDS_EACH
    while (started := time.perf_counter()) < end or len(times) < 2:
        work()
        times.append(time.perf_counter() - started)
    return min(times)

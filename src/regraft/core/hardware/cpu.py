"""Finds what this machine's processor can do, and tunes the process for running a model on it."""

import ctypes
import math
import os
from contextlib import suppress
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def has_fast_bf16(description: Path = Path("/proc/cpuinfo")) -> bool:
    """True if the processor has bf16 instructions. Without them torch emulates bf16, several times slower than fp32."""
    with suppress(OSError):
        return not {"avx512_bf16", "amx_bf16"}.isdisjoint(description.read_text().split())
    return False


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Returns how many cores this process may use. A container sees all of its host's cores, but has a quota."""
    counts = [len(os.sched_getaffinity(0))]
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # This version of cgroups is absent, or the quota is "max".
            quota, period = (int(word) for name in names for word in (cgroups / name).read_text().split())
            if quota > 0:
                counts.append(math.ceil(quota / period))
    return min(counts)


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse.

    Otherwise it returns each large tensor to the kernel, which has to clear the same pages again at every step.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    """Makes glibc give back the memory that it has kept. That is due when the freed sizes will not be needed again."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)

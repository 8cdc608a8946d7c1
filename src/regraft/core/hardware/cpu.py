"""What makes a model faster on this machine's processor."""

import ctypes
import math
import os
from contextlib import suppress
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def has_fast_bf16(description: Path = Path("/proc/cpuinfo")) -> bool:
    """Without these instructions, torch emulates bf16, which is several times slower than fp32."""
    with suppress(OSError):
        return not {"avx512_bf16", "amx_bf16"}.isdisjoint(description.read_text().split())
    return False


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """A container sees all of its host's, and may use only its quota."""
    counts = [len(os.sched_getaffinity(0))]
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # No such version of cgroups, or "max".
            quota, period = (int(word) for name in names for word in (cgroups / name).read_text().split())
            counts += [math.ceil(quota / period)] * (quota > 0)
    return min(counts)


def keep_freed_memory() -> None:
    """glibc gives each large tensor back to the kernel, which then has to clear the same pages at every step."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)

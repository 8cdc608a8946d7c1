"""What makes a model faster on this machine's processor."""

import ctypes
from contextlib import suppress
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def has_fast_bf16(description: Path = Path("/proc/cpuinfo")) -> bool:
    """Without these instructions, torch emulates bf16, which is several times slower than fp32."""
    with suppress(OSError):
        return not {"avx512_bf16", "amx_bf16"}.isdisjoint(description.read_text().split())
    return False


def keep_freed_memory() -> None:
    """glibc gives each large tensor back to the kernel, which then has to clear the same pages at every step."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)

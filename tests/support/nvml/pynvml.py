"""Stands in for NVML, as a container sees it. FAKE_GPUS is a JSON list of cards.

A card has `total` and `free` in GB (no total is a GB10), `busy` if a process is listed ("unknown": the question
is refused), `screen` for the GB that Xorg holds, and in MIG mode a list of `slices`, which have the same keys.
"""

import json
import os
from types import SimpleNamespace

RESERVED = 0.5  # By the driver, and counted as used.


class NVMLError(Exception):
    pass


def _gpus():
    return json.loads(os.environ["FAKE_GPUS"])


def _permitted(handle):
    if "slices" in handle:
        raise NVMLError("Insufficient Permissions")
    return handle


def nvmlInit():
    if not _gpus():
        raise NVMLError("Driver Not Loaded")


def nvmlShutdown():
    pass


def nvmlSystemGetDriverVersion():
    return "550.127.05"


def nvmlSystemGetCudaDriverVersion():
    return 12040


def nvmlDeviceGetCount():
    return len(_gpus())


def nvmlDeviceGetHandleByIndex(index):
    return _gpus()[index] | {"uuid": f"GPU-{index}{index}aabbcc"}


def nvmlDeviceGetMigMode(handle):
    if "slices" not in handle:
        raise NVMLError("Not Supported")
    return [1, 1]


def nvmlDeviceGetMaxMigDeviceCount(handle):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(handle, index):
    if index >= len(handle["slices"]):
        raise NVMLError("Not Found")
    return handle["slices"][index] | {"uuid": f"MIG-{index}{index}ddeeff"}


def nvmlDeviceGetUUID(handle):
    return handle["uuid"]


def nvmlDeviceGetName(handle):
    return "NVIDIA Test"


def nvmlDeviceGetMemoryInfo(handle):
    if "total" not in _permitted(handle):
        raise NVMLError("Not Supported")
    free = handle.get("free", handle["total"] - RESERVED - handle.get("screen", 0))
    return SimpleNamespace(total=int(handle["total"] * 1e9), free=int(free * 1e9))


def nvmlDeviceGetComputeRunningProcesses(handle):
    if handle.get("busy") == "unknown":
        raise NVMLError("Not Supported")
    return [SimpleNamespace(pid=1, usedGpuMemory=None)] * _permitted(handle).get("busy", False)


def nvmlDeviceGetGraphicsRunningProcesses(handle):
    return [SimpleNamespace(pid=2, usedGpuMemory=int(handle["screen"] * 1e9))] if "screen" in _permitted(handle) else []

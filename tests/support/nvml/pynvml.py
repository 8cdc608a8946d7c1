"""Stands in for NVML. FAKE_GPUS is a JSON list of {"total": GB, "free": GB, "busy": bool}; no total is a GB10."""

import json
import os
from types import SimpleNamespace


class NVMLError(Exception):
    pass


def _gpus():
    return json.loads(os.environ["FAKE_GPUS"])


def nvmlInit():
    if not _gpus():
        raise NVMLError("Driver Not Loaded")


def nvmlShutdown():
    pass


def nvmlDeviceGetCount():
    return len(_gpus())


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetUUID(handle):
    return f"GPU-{handle}{handle}aabbcc"


def nvmlDeviceGetName(handle):
    return "NVIDIA Test"


def nvmlDeviceGetMemoryInfo(handle):
    gpu = _gpus()[handle]
    if "total" not in gpu:
        raise NVMLError("Not Supported")
    return SimpleNamespace(total=int(gpu["total"] * 1e9), free=int(gpu.get("free", gpu["total"]) * 1e9))


def nvmlDeviceGetComputeRunningProcesses(handle):
    return [SimpleNamespace(pid=1)] * _gpus()[handle].get("busy", False)


def nvmlDeviceGetGraphicsRunningProcesses(handle):
    return []

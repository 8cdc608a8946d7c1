"""NVIDIA GPUs, through NVML."""

import logging
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_NEAR_MEDIAN = 0.8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gpu:
    index: int  # NVML's, which is nvidia-smi's: in the order of the PCI bus.
    uuid: str
    name: str
    total: int | None  # Bytes. None where the GPU shares the host's memory, as the GB10 does.
    free: int | None
    has_processes: bool  # True also if NVML will not say.


def list_gpus() -> list[Gpu]:
    """Every GPU of the machine, whatever CUDA_VISIBLE_DEVICES says. Empty without a driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        return [_describe(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        log.warning("NVML cannot list the GPUs: %s", error)
        return []
    finally:
        pynvml.nvmlShutdown()


def _describe(nvml: Any, index: int) -> Gpu:
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    total = free = None
    has_processes = True
    with suppress(nvml.NVMLError):
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
    with suppress(nvml.NVMLError):
        computing = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        has_processes = bool(computing or nvml.nvmlDeviceGetGraphicsRunningProcesses(handle))
    return Gpu(index, nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle), total, free, has_processes)


def reset_idle_gpus() -> None:
    """Best effort: most containers may not reset a GPU."""
    for gpu in list_gpus():
        if gpu.has_processes:
            log.info("GPU %d is in use, so it is not reset", gpu.index)
            continue
        try:
            subprocess.run(["nvidia-smi", "--gpu-reset", "-i", gpu.uuid], check=True, capture_output=True, timeout=60)
            log.info("GPU %d was reset", gpu.index)
        except (OSError, subprocess.SubprocessError) as error:
            log.warning("GPU %d could not be reset: %s", gpu.index, error)


def visible(gpus: list[Gpu], setting: str | None) -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES names, in its order. As in CUDA, an entry that is not valid ends the list."""
    if setting is None:
        return gpus
    chosen: list[Gpu] = []
    for entry in (part.strip() for part in setting.split(",")):
        if entry.startswith("MIG-") and gpus:  # NVML lists the whole card, not the slice's memory.
            found = [Gpu(-1, entry, "MIG instance", None, None, has_processes=True)]
        elif entry.startswith("GPU-"):
            found = [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
        else:
            found = [gpu for gpu in gpus if entry == str(gpu.index)]
        if len(found) != 1 or found[0] in chosen:
            break
        chosen += found
    return chosen


def without_smallest(gpus: list[Gpu]) -> list[Gpu]:
    """Drops those with much less memory than the median, such as a card that only drives the screen."""
    sizes = sorted(gpu.total or 0 for gpu in gpus)
    return [gpu for gpu in gpus if (gpu.total or 0) >= _NEAR_MEDIAN * sizes[len(sizes) // 2]]

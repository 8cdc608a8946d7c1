"""NVIDIA GPUs, through NVML."""

import logging
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_NEAR_MEDIAN = 0.8
_IDLE_BYTES = 1_500_000_000  # NVML counts what the driver reserves as used.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gpu:
    index: int  # NVML's, which is nvidia-smi's: in the order of the PCI bus.
    uuid: str
    name: str
    total: int | None  # Bytes. None where the GPU shares the host's memory, as the GB10 does.
    free: int | None
    is_busy: bool  # Something computes on it, or NVML cannot tell. Driving a screen does not count.

    @property
    def is_slice(self) -> bool:
        """Of a card in MIG mode, whose index it shares."""
        return self.uuid.startswith("MIG-")


def list_gpus() -> list[Gpu]:
    """Every GPU of the machine, whatever CUDA_VISIBLE_DEVICES says. Empty without a driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [
            _describe(pynvml, index, handle)
            for index, card in enumerate(cards)
            for handle in [*_slices(pynvml, card)] or [card]
        ]
    except pynvml.NVMLError as error:
        log.warning("NVML cannot list the GPUs: %s", error)
        return []
    finally:
        pynvml.nvmlShutdown()


def _slices(nvml: Any, card: Any) -> Iterator[Any]:
    """In a container, the card itself then answers every question with NoPermission."""
    with suppress(nvml.NVMLError):
        is_sliced, _ = nvml.nvmlDeviceGetMigMode(card)
        for place in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card) if is_sliced else 0):
            with suppress(nvml.NVMLError):
                yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, place)


def _describe(nvml: Any, index: int, handle: Any) -> Gpu:
    total = free = None
    is_busy, drawing = None, 0
    with suppress(nvml.NVMLError):
        is_busy = bool(nvml.nvmlDeviceGetComputeRunningProcesses(handle))
    with suppress(nvml.NVMLError):
        drawing = sum(each.usedGpuMemory or 0 for each in nvml.nvmlDeviceGetGraphicsRunningProcesses(handle))
    with suppress(nvml.NVMLError):
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
        is_busy = is_busy or total - free - drawing > _IDLE_BYTES  # In a container, NVML often lists no process.
    uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
    return Gpu(index, uuid, name, total, free, is_busy is not False)


def driver_versions() -> tuple[str, str] | None:
    """Its own, and that of the newest CUDA that it runs."""
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            cuda = pynvml.nvmlSystemGetCudaDriverVersion()
            return pynvml.nvmlSystemGetDriverVersion(), f"{cuda // 1000}.{cuda % 1000 // 10}"
        finally:
            pynvml.nvmlShutdown()
    return None


def reset_idle_gpus() -> None:
    """Best effort: most containers may not reset a GPU."""
    for gpu in list_gpus():
        if gpu.is_busy or gpu.is_slice:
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
        if entry.startswith(("GPU-", "MIG-")):
            found = [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
        else:
            found = [gpu for gpu in gpus if entry == str(gpu.index)][:1]
        if entry.startswith("MIG-") and gpus and not found:  # Its older form, MIG-GPU-…/1/0, is no id of NVML's.
            found = [Gpu(-1, entry, "MIG instance", None, None, is_busy=False)]
        if len(found) != 1 or found[0] in chosen:
            break
        chosen += found
    return chosen


def without_smallest(gpus: list[Gpu]) -> list[Gpu]:
    """Drops those with much less memory than the median, such as a card that only drives the screen."""
    sizes = sorted(gpu.total or 0 for gpu in gpus)
    return [gpu for gpu in gpus if (gpu.total or 0) >= _NEAR_MEDIAN * sizes[len(sizes) // 2]]

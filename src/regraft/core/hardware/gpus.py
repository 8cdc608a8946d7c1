"""Lists and describes NVIDIA GPUs, through NVML."""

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
    index: int  # NVML's index, which nvidia-smi shows too. It follows the order of the PCI bus.
    uuid: str
    name: str
    total: int | None  # Bytes. None where the GPU shares the host's memory, as the GB10 does.
    free: int | None
    is_busy: bool  # True if a process computes on the GPU, or NVML cannot tell. Driving a screen does not count.

    @property
    def is_slice(self) -> bool:
        """True if this GPU is one slice of a card in NVIDIA's MIG mode. A slice has the same index as its card."""
        return self.uuid.startswith("MIG-")


def list_gpus() -> list[Gpu]:
    """Returns every GPU of the machine, whatever CUDA_VISIBLE_DEVICES says. Without a driver, the list is empty."""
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
    """Yields the NVML handle of each slice of a GPU that is partitioned with NVIDIA's MIG.

    In a container, NVML answers every query about the partitioned card itself with NoPermission.
    """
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
        drawing = sum(process.usedGpuMemory or 0 for process in nvml.nvmlDeviceGetGraphicsRunningProcesses(handle))
    with suppress(nvml.NVMLError):
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
        is_busy = is_busy or total - free - drawing > _IDLE_BYTES  # In a container, NVML often lists no process.
    uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
    return Gpu(index, uuid, name, total, free, is_busy is not False)


def driver_versions() -> tuple[str, str] | None:
    """Returns the NVIDIA driver's version and the newest CUDA version that it runs, or None without a driver."""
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
    """Tries to reset every GPU that is not in use, with nvidia-smi.

    A failure is only logged, because most containers are not permitted to reset GPUs.
    """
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
    """Returns the GPUs that `setting`, a value of CUDA_VISIBLE_DEVICES, names, in its order.

    As in CUDA, an entry that is not valid ends the list.
    """
    if setting is None:
        return gpus
    chosen: list[Gpu] = []
    for entry in (part.strip() for part in setting.split(",")):
        if entry.startswith(("GPU-", "MIG-")):
            found = [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
        else:
            found = [gpu for gpu in gpus if entry == str(gpu.index)][:1]
        # NVML does not know the older form of a slice's name, MIG-GPU-…/1/0.
        if entry.startswith("MIG-") and gpus and not found:
            found = [Gpu(-1, entry, "MIG instance", None, None, is_busy=False)]
        if len(found) != 1 or found[0] in chosen:
            break
        chosen += found
    return chosen


def without_smallest(gpus: list[Gpu]) -> list[Gpu]:
    """Returns `gpus` without those that have much less memory than the median, such as a card for the screen."""
    sizes = sorted(gpu.total or 0 for gpu in gpus)
    return [gpu for gpu in gpus if (gpu.total or 0) >= _NEAR_MEDIAN * sizes[len(sizes) // 2]]

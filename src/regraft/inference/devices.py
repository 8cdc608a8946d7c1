"""Decides where a model runs and in what dtype, for every stage and command but training."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace

import psutil

from regraft.core.errors import InputError, TransientError
from regraft.core.formatting import size_text
from regraft.core.hardware.cpu import has_fast_bf16
from regraft.core.hardware.gpus import Gpu, list_gpus, visible
from regraft.core.hardware.memory import memory_limit

SEVERAL_GPUS = "cuda:all"
# On a machine with GPUs, a model with more parameters than this runs on the CPU only if the user asks.
LARGE = 1_000_000_000
_HEADROOM = 1.3  # For activations and the attention cache.

# The GPUs that this process has taken. NVML shows them as busy from then on, also once the model is freed.
_taken: list[Gpu] = []


def choose_device(
    setting: str,
    parameters: int,
    reserved: Collection[str] = (),
    dtype: str | None = None,
    *,
    key: str = "--device",
) -> str:
    """Returns the device for a model of that many parameters. Raises if there is no fit place for it.

    `reserved` are the trainer's GPUs, which look idle for a moment whenever the trainer restarts. `key` is the name
    under which the user can give `setting`.
    """
    if setting not in ("auto", "cpu"):
        return setting
    if setting == "auto" and (gpus := visible_gpus()):
        if chosen := fewest_with_room(idle(gpus, reserved), parameters, dtype):
            _taken[:] = chosen
            # This is set before torch starts CUDA, so that torch touches no other GPU.
            os.environ["CUDA_VISIBLE_DEVICES"] = _names(chosen)
            import torch

            if torch.cuda.is_available():
                return SEVERAL_GPUS if len(chosen) > 1 else "cuda"
        if parameters > LARGE:
            raise _no_gpu(gpus, parameters, dtype, key, has_room=bool(chosen))
    needed = bytes_to_run(parameters, dtype or "float32")
    if needed > (room := min(psutil.virtual_memory().available, memory_limit())):
        raise TransientError(
            f"running this model on the CPU needs {size_text(needed)} of memory, and {size_text(room)} is free. "
            "Leave a GPU free for it, or run `regraft merge` when training has ended."
        )
    return "cpu"


def dtype_on(device: str, *, fastest: bool = False) -> str:
    """Returns the dtype in which a model runs on a device.

    On the CPU that is float32, unless speed matters more than the last digits and the processor is faster in bfloat16.
    """
    return "float32" if device == "cpu" and not (fastest and has_fast_bf16()) else "bfloat16"


def bytes_to_run(parameters: int, dtype: str | None = None) -> float:
    """Returns the memory that a model needs to write replies. With no `dtype`, it is the one that a GPU uses."""
    return parameters * (4 if dtype == "float32" else 2) * _HEADROOM


def visible_gpus() -> list[Gpu]:
    """Returns the GPUs that this process may use. Those that it has taken are given as they were before it did."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    now = visible(list_gpus(), setting)
    return _taken[:] if now and _taken and setting == _names(_taken) else now


def idle(gpus: Sequence[Gpu], reserved: Collection[str]) -> list[Gpu]:
    return [gpu for gpu in gpus if not gpu.is_busy and gpu.uuid not in reserved]


def fewest_with_room(gpus: Sequence[Gpu], parameters: int, dtype: str | None = None) -> list[Gpu]:
    """Returns the fewest of these GPUs that have room for a model together, or none if all of them have not.

    MIG slices are never combined, because a process sees only one slice.
    """
    in_order, needed = sorted(gpus, key=_room, reverse=True), bytes_to_run(parameters, dtype)
    cards = [gpu for gpu in in_order if not gpu.is_slice]
    groups = [in_order[:1], *(cards[:count] for count in range(2, len(cards) + 1))]
    return next((group for group in groups if sum(map(_room, group)) > needed), [])


def places_for_copies(setting: str, parameters: int) -> list[str]:
    """Returns a value of CUDA_VISIBLE_DEVICES for each copy of a model that the idle GPUs have room for."""
    free, places = idle(visible_gpus(), ()) if setting == "auto" else [], []
    while chosen := fewest_with_room(free, parameters):
        places.append(_names(chosen))
        free = [gpu for gpu in free if gpu not in chosen]
    return places


def can_ever_hold(gpus: Sequence[Gpu], parameters: int, dtype: str | None = None) -> bool:
    """True if the GPUs have room for a model when nothing else uses them."""
    return bool(fewest_with_room([replace(gpu, free=gpu.total) for gpu in gpus], parameters, dtype))


def _room(gpu: Gpu) -> int:
    return memory_limit() if gpu.free is None and gpu.index >= 0 else gpu.free or 0  # A GB10 uses the host's memory.


def _names(gpus: Sequence[Gpu]) -> str:
    return ",".join(gpu.uuid for gpu in gpus)


def _no_gpu(gpus: Sequence[Gpu], parameters: int, dtype: str | None, key: str, *, has_room: bool) -> Exception:
    """Returns the error for a large model that cannot have a GPU."""
    needs = f"this model needs {size_text(bytes_to_run(parameters, dtype))} of GPU memory"
    on_cpu = f"set {key} to cpu, where it may take hours."
    if has_room:
        return InputError(f"torch cannot use this machine's GPUs. Install a build of torch for CUDA, or {on_cpu}")
    if can_ever_hold(gpus, parameters, dtype):
        return TransientError(f"{needs}, and the GPUs are in use. Try again when they are free, or {on_cpu}")
    why = " in float32, as the run's earlier scores were computed" if dtype == "float32" else ""
    return InputError(f"{needs}{why}, and this machine has less. Use a larger machine, or {on_cpu}")

"""Chooses the device on which a model runs, without taking a GPU or memory that a trainer needs."""

import os
from collections.abc import Collection

import psutil

from regraft.core.errors import TransientError
from regraft.core.formatting import size_text
from regraft.core.hardware.gpus import list_gpus, visible
from regraft.core.hardware.memory import memory_limit

SEVERAL_GPUS = "cuda:all"
_HEADROOM = 1.3  # For activations and the attention cache.


def choose_device(setting: str, parameters: int, reserved: Collection[str] = (), dtype: str | None = None) -> str:
    """Returns the device for a model of that many parameters. Raises if it must run on the CPU and does not fit.

    `reserved` are the trainer's GPUs, which look idle for a moment whenever the trainer restarts.
    """
    if setting == "auto":
        if chosen := _idle_gpus(parameters * (4 if dtype == "float32" else 2) * _HEADROOM, reserved):
            # This is set before torch starts CUDA, so that torch touches no other GPU.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(chosen)
            import torch

            if torch.cuda.is_available():
                return SEVERAL_GPUS if len(chosen) > 1 else "cuda"
    elif setting != "cpu":
        return setting
    needed = parameters * (4 if dtype in (None, "float32") else 2) * _HEADROOM
    if needed > (room := min(psutil.virtual_memory().available, memory_limit())):
        raise TransientError(
            f"running this model on the CPU needs {size_text(needed)} of memory, and {size_text(room)} is free. "
            "Leave a GPU free for it, or run `regraft merge` when training has ended."
        )
    return "cpu"


def _idle_gpus(needed: float, reserved: Collection[str]) -> list[str]:
    """Returns the UUIDs of the fewest idle GPUs that have `needed` bytes free.

    MIG slices are never combined, because a process sees only one slice.
    """
    gpus = visible(list_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    idle = sorted(
        (gpu for gpu in gpus if not gpu.is_busy and gpu.uuid not in reserved), key=lambda gpu: -(gpu.free or 0)
    )
    cards = [gpu for gpu in idle if not gpu.is_slice]
    groups = [idle[:1], *(cards[:count] for count in range(2, len(cards) + 1))]
    return next(([gpu.uuid for gpu in group] for group in groups if sum(gpu.free or 0 for gpu in group) > needed), [])

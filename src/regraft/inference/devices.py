"""Where a model is scored. It must take nothing that a trainer needs."""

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
    """`reserved` are the trainer's GPUs, which are idle for a moment whenever it restarts."""
    if setting == "auto":
        if chosen := _idle_gpus(parameters * (4 if dtype == "float32" else 2) * _HEADROOM, reserved):
            # Before torch starts CUDA, so that it touches no other.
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
    """The fewest that hold it. A process sees only one MIG slice."""
    gpus = visible(list_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    idle = sorted(
        (each for each in gpus if not each.is_busy and each.uuid not in reserved), key=lambda each: -(each.free or 0)
    )
    cards = [each for each in idle if not each.is_slice]
    groups = [idle[:1], *(cards[:count] for count in range(2, len(cards) + 1))]
    return next(
        ([each.uuid for each in group] for group in groups if sum(each.free or 0 for each in group) > needed), []
    )

"""Where a model is scored. It must take nothing that a trainer needs."""

import os
from collections.abc import Collection

import psutil

from regraft.errors import TransientError
from regraft.formatting import size_text
from regraft.hardware.gpus import list_gpus, visible
from regraft.hardware.memory import memory_limit

_HEADROOM = 1.3  # For activations and the attention cache.


def choose_device(setting: str, parameters: int, reserved: Collection[str] = ()) -> str:
    """`reserved` are the trainer's GPUs, which are idle for a moment whenever it restarts."""
    if setting == "auto":
        for gpu in visible(list_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")):
            if not gpu.has_processes and gpu.uuid not in reserved and (gpu.free or 0) > 2 * parameters * _HEADROOM:
                os.environ["CUDA_VISIBLE_DEVICES"] = gpu.uuid  # Before torch starts CUDA, so that it touches no other.
                import torch

                if torch.cuda.is_available():
                    return "cuda"
    elif setting != "cpu":
        return setting
    needed, room = 4 * parameters * _HEADROOM, min(psutil.virtual_memory().available, memory_limit())
    if needed > room:
        raise TransientError(
            f"running this model on the CPU needs {size_text(needed)} of memory, and {size_text(room)} is free. "
            "Leave a GPU free for it, or run `regraft merge` when training has ended."
        )
    return "cpu"

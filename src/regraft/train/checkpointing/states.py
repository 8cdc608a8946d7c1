"""Saves and loads the optimizer's and the random generators' state, in forms that load without running code."""

import copy
import pickle
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch

from regraft.core.errors import InputError

# A schedule written with numpy leaves numpy scalars in the optimizer's learning rates.
_NUMPY_SCALARS: list[Any] = [
    np.float64(0).__reduce__()[0],
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64", "bool")),
]


def load_state(path: Path, map_location: Any = "cpu") -> Any:
    """Loads a file that torch saved, and refuses one that would run code."""
    try:
        with torch.serialization.safe_globals(_NUMPY_SCALARS):
            return torch.load(path, map_location=map_location, weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        cause = next((line.strip() for line in str(error).splitlines() if "Unsupported" in line), str(error))
        raise InputError(
            f"{path}: is damaged, or needs to run code ({cause}). Load it yourself if you trust it."
        ) from None


def random_state() -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
    }
    return state | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})  # type: ignore[no-untyped-call]


def restore_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


def random_state_file(rank: int, world_size: int) -> str:
    return "rng_state.pth" if world_size == 1 else f"rng_state_{rank}.pth"


def identity(tensor: torch.Tensor) -> object:
    """Returns a value that is equal for tensors which share their memory, as tied weights do."""
    return (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.numel() else id(tensor)


def on_host(state: Any, copies: dict[object, torch.Tensor]) -> Any:
    """Returns a copy of a state dict in host memory, which further training does not change. Tied weights stay tied."""
    if isinstance(state, torch.Tensor):
        if identity(state) not in copies:
            copies[identity(state)] = state.detach().to("cpu", copy=True)
        return copies[identity(state)]
    if isinstance(state, dict):
        duplicate = copy.copy(state)
        for key, value in state.items():
            duplicate[key] = on_host(value, copies)
        return duplicate
    return (
        type(state)(on_host(item, copies) for item in state) if type(state) in (list, tuple) else copy.deepcopy(state)
    )

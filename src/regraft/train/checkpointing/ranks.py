"""Runs an action on several ranks, so that a failure on one rank raises on all of them, and no rank hangs."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as distributed

from regraft.core.errors import RegraftError
from regraft.core.process.gloo import let_gloo_finish_at_exit

Result = TypeVar("Result")

_LONGEST_SAVE = timedelta(hours=6)
_groups: "WeakKeyDictionary[Any, Any]" = WeakKeyDictionary()


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def rank() -> int:
    return distributed.get_rank() if is_distributed() else 0


def world_size() -> int:
    return distributed.get_world_size() if is_distributed() else 1


def on_all(action: Callable[[], Result]) -> list[Result]:
    """Runs an action on every rank, and returns every rank's result. The results must be picklable."""
    if not is_distributed():
        return [action()]
    let_gloo_finish_at_exit()
    group, result, error = _patient_group(), None, None
    try:
        result = action()
    except Exception as raised:
        error = raised
    outcomes: list[Any] = [None] * world_size()
    distributed.all_gather_object(outcomes, (result, error and (str(error) or repr(error))), group)
    if error:
        raise error
    for number, (_, message) in enumerate(outcomes):
        if message:
            raise RegraftError(f"rank {number} failed: {message}")
    return [result for result, _ in outcomes]


def _patient_group() -> Any:
    """Returns a process group with a long timeout.

    In the loop's own group, NCCL would abort the ranks that have waited ten minutes for rank 0 to save.
    """
    if (world := distributed.group.WORLD) not in _groups:
        _groups[world] = distributed.new_group(backend="gloo", timeout=_LONGEST_SAVE)
    return _groups[world]


def on_first(action: Callable[[], Result]) -> Result:
    """Runs an action on rank 0 only, and returns its result on every rank."""
    results: list[Any] = on_all(action if rank() == 0 else lambda: None)
    first: Result = results[0]
    return first

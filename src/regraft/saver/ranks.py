"""Keeps the ranks in step, so that a failure on one raises on all and hangs none."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as distributed

from regraft.errors import RegraftError
from regraft.process.gloo import let_gloo_finish_at_exit

Result = TypeVar("Result")


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def rank() -> int:
    return distributed.get_rank() if is_distributed() else 0


def world_size() -> int:
    return distributed.get_world_size() if is_distributed() else 1


def on_all(action: Callable[[], Result]) -> list[Result]:
    """Every rank's result, which must pickle."""
    if not is_distributed():
        return [action()]
    let_gloo_finish_at_exit()
    result, error = None, None
    try:
        result = action()
    except Exception as raised:
        error = raised
    outcomes: list[Any] = [None] * world_size()
    distributed.all_gather_object(outcomes, (result, error and (str(error) or repr(error))))
    if error:
        raise error
    for number, (_, message) in enumerate(outcomes):
        if message:
            raise RegraftError(f"rank {number} failed: {message}")
    return [result for result, _ in outcomes]


def on_first(action: Callable[[], Result]) -> Result:
    """Rank 0 acts, and all get its result."""
    results: list[Any] = on_all(action if rank() == 0 else lambda: None)
    first: Result = results[0]
    return first

"""What all tasks share. The disk decides what is done, so Prefect caches nothing."""

from collections import deque
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run

from regraft.errors import BusyError, TransientError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

last_task_runs: deque[str] = deque(maxlen=20)  # Their ids: an embedded server is not stopped until it has them.


def _is_transient(task: Any, task_run: Any, state: Any) -> bool:
    error = state.result(raise_on_failure=False)
    return isinstance(error, TransientError) and not isinstance(error, BusyError)


def step(run_name: str, retries: int = 0) -> Callable[[Callable[Parameters, Result]], Task[Parameters, Result]]:
    """A task that is retried after a transient error, and after no other."""

    def decorate(function: Callable[Parameters, Result]) -> Task[Parameters, Result]:
        @wraps(function)
        def noted(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
            try:
                return function(*arguments, **options)
            finally:
                last_task_runs.append(task_run.id)

        return task(
            task_run_name=run_name,
            retries=retries,
            retry_condition_fn=_is_transient,
            cache_policy=NO_CACHE,
            persist_result=False,
        )(noted)

    return decorate

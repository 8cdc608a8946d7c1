"""Runs every Prefect task in the same way. The disk decides what is done, so Prefect caches nothing."""

import contextvars
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

from prefect import State, Task, allow_failure, task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext
from prefect.states import Cancelled

from regraft.core.errors import BusyError, RegraftError, StoppedError, TransientError

Result = TypeVar("Result")

log = logging.getLogger(__name__)
last_task_runs: deque[str] = deque(maxlen=20)  # Their ids: an embedded server is not stopped until it has them.


class Retries(NamedTuple):
    """The wait before each retry of a task. A task is retried only after a TransientError."""

    delays: tuple[float, ...] = ()

    @classmethod
    def of(cls, count: int, cooldown: float) -> "Retries":
        return cls((cooldown,) * count)


NO_RETRIES = Retries()
OUTAGE = Retries((1, 2, 4, 8, 16, 32))  # For reading the inputs and ROOT, on which all else waits.


@dataclass(frozen=True)
class Ended(Generic[Result]):
    """The result or error of a Prefect task run.

    Passing it as another task's `after` draws an edge in Prefect's graph.
    """

    state: State[Any] | None
    value: Result | None = None
    error: BaseException | None = None

    def result(self) -> Result:
        if self.error:
            raise self.error
        return self.value  # type: ignore[return-value]


def submit(
    name: str,
    work: Callable[[], Result],
    after: Iterable[Ended[Any]] = (),
    retries: Retries = NO_RETRIES,
    label: str = "",
) -> "Future[Ended[Result]]":
    """Starts a run of the task `name`, which the UI shows as `label`.

    It runs in a daemon thread, and not in one of Prefect's: those keep the process alive while a task waits to retry.
    """
    future: Future[Ended[Result]] = Future()
    upstream = [ended.state for ended in after if ended.state]

    def run() -> None:
        try:
            future.set_result(run_task(name, label or name, work, upstream, retries))
        except BaseException as error:
            future.set_result(Ended(None, error=error))

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future


def call(
    name: str, work: Callable[[], Result], after: Iterable[Ended[Any]] = (), retries: Retries = NO_RETRIES
) -> Ended[Result]:
    """Runs a task, waits for it, and raises what it raised."""
    ended = submit(name, work, after, retries).result()
    ended.result()
    return ended


def run_task(
    name: str, label: str, work: Callable[[], Result], upstream: list[State[Any]], retries: Retries
) -> Ended[Result]:
    last: list[Ended[Result]] = []  # Kept from Prefect, which would walk through a large value, and keep it.

    def one_attempt() -> State[Any] | None:
        running = TaskRunContext.get()
        assert running
        try:
            last[:] = [Ended(None, work())]
        except StoppedError as error:
            last[:] = [Ended(None, error=error)]
            return Cancelled(message=str(error))
        except Exception as error:
            last[:] = [Ended(None, error=error)]
            if _is_transient(error) and (delays := retries.delays[running.task_run.run_count - 1 :]):
                log.warning("%s is tried again in %g s: %s", label, delays[0], error)
            elif not isinstance(error, RegraftError):
                log.exception("%s met a bug", label)
            raise
        return None

    wait_for = [allow_failure(state) for state in upstream if state.is_completed() or state.is_failed()]
    state = _task(name, retries)(label, one_attempt, wait_for=wait_for, return_state=True)
    last_task_runs.append(str(state.state_details.task_run_id))
    return Ended(state, last[0].value, last[0].error)


@cache
def _task(name: str, retries: Retries) -> Task[Any, Any]:
    def run(label: str, attempt: Callable[[], object]) -> object:
        return attempt()

    made = task(
        name=name,
        task_run_name="{label}",
        retries=len(retries.delays),
        retry_delay_seconds=list(retries.delays) or None,
        retry_condition_fn=lambda _task, _run, state: _is_transient(state.result(raise_on_failure=False)),
        cache_policy=NO_CACHE,
        persist_result=False,
    )(run)
    made.task_key = f"regraft-{name}"  # It would be the function's, which all share.
    return made


def _is_transient(error: object) -> bool:
    return isinstance(error, TransientError) and not isinstance(error, BusyError)

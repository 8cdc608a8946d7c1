"""Runs a flow from the command line: on the configured server, or else on an embedded one."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, NoReturn

from regraft.core.errors import RegraftError
from regraft.core.process.ports import free_port
from regraft.tasks.servers import api_url, embedded_command, serving, spare_loopback_from_proxies

_FLUSH_SECONDS = 10
_RECORDING_SECONDS = 15  # For Prefect to record the end. With its server gone, it would keep trying for minutes.

log = logging.getLogger(__name__)


def run_flow(name: str, leave: Callable[[str | BaseException], NoReturn], verbose: bool, **parameters: Any) -> str:
    """Runs a flow, and returns its summary or raises its error.

    If Prefect hangs after the flow has ended, `leave` is called with that summary or error, and ends the process.
    """
    os.environ.setdefault("DO_NOT_TRACK", "1")
    module = f"regraft.flows.{name}"
    with some_server(meanwhile=lambda: import_module(module)) as is_embedded:
        from regraft.tasks.ending import watching_terminal

        flow, terminal = getattr(import_module(module), name), _Terminal(leave, has_ui=not is_embedded)
        token = watching_terminal.set(terminal)
        try:
            with _one_console(verbose):
                state = flow(**parameters, return_state=True)
                _flush(state.state_details.flow_run_id, wait_for_task_runs=is_embedded)
        except Exception as error:  # The flow's own errors come back in its state.
            if terminal.outcome is None:
                raise RegraftError(f"Prefect could not start the run ({error!r}). Is its server up?") from error
            log.warning("%s", _NOT_RECORDED)
        finally:
            terminal.timer.cancel()
            watching_terminal.reset(token)
    if isinstance(terminal.outcome, BaseException):
        raise terminal.outcome
    return str(state.result()) if terminal.outcome is None else terminal.outcome


_NOT_RECORDED = "Prefect's server does not answer, so it may go on showing this run as Running"


class _Terminal:
    def __init__(self, leave: Callable[[str | BaseException], NoReturn], has_ui: bool) -> None:
        self.outcome: str | BaseException | None = None
        self.timer = threading.Timer(_RECORDING_SECONDS, self._give_up)
        self.timer.daemon, self._leave, self._has_ui = True, leave, has_ui

    def started(self, url: str | None) -> None:
        if url and self._has_ui:
            log.info("in Prefect's UI: %s", url)

    def ended(self, outcome: str | BaseException) -> None:
        self.outcome = outcome
        self.timer.start()

    def _give_up(self) -> None:
        assert self.outcome is not None
        log.warning("%s", _NOT_RECORDED)
        self._leave(self.outcome)


@contextmanager
def _one_console(verbose: bool) -> Iterator[None]:
    """Prints only regraft's own log, with one line for each event. With `verbose`, Prefect's own lines are added."""
    from prefect.logging.handlers import PrefectConsoleHandler

    root, ours = logging.getLogger(), logging.getLogger("regraft").handlers
    before = root.handlers
    plain = logging.StreamHandler()  # Prefect's own ends the process when its reader has gone, as `| head` does.
    plain.setFormatter(logging.Formatter("prefect: %(message)s"))
    plain.addFilter(lambda record: verbose and not hasattr(record, "from_regraft"))
    root.handlers = [plain, *(handler for handler in before if not isinstance(handler, PrefectConsoleHandler))]
    for handler in () if verbose else ours:
        handler.addFilter(_is_an_event)
    try:
        yield
    finally:
        root.handlers = before
        for handler in ours:
            handler.removeFilter(_is_an_event)


def _is_an_event(record: logging.LogRecord) -> bool:
    """True if a log line is shown on the console.

    The details of what a graft reads and writes are not: they are in the graft's merge.log, and in Prefect's UI.
    """
    return record.levelno > logging.INFO or record.name != "regraft.graft.execute"


@contextmanager
def some_server(meanwhile: Callable[[], object] = lambda: None) -> Iterator[bool]:
    """Provides the configured Prefect server, or else starts a temporary one.

    Yields True if it is the temporary one.
    """
    from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

    settings = get_current_settings()
    if settings.api.url:
        require_server()
        yield False
        return
    port = free_port()
    spare_loopback_from_proxies()
    with (
        serving(embedded_command(port), port, settings.home, meanwhile),
        temporary_settings({PREFECT_API_URL: api_url(port)}),
    ):
        try:
            yield True
        finally:
            logging.disable(logging.CRITICAL)  # Prefect's background threads complain when their server goes.


def require_server() -> None:
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            address = client.api_url.copy_with(userinfo=b"")
            raise RegraftError(
                f"Prefect's server at {address} does not answer ({type(error).__name__}). "
                "Start it with `regraft up`, or unset PREFECT_API_URL to run without one."
            )


def _flush(flow_run_id: Any, wait_for_task_runs: bool) -> None:
    """Waits until Prefect's server has recorded the flow run's task runs and logs.

    The server records them with a delay, and loses them if it is stopped at once.
    """
    from prefect.client.orchestration import get_client
    from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId, TaskRunFilter
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    from regraft.tasks.policy import last_task_runs

    deadline = time.monotonic() + _FLUSH_SECONDS
    with suppress(Exception), get_client(sync_client=True) as client:  # History is worth a wait, never a failure.
        APILogWorker.drain_all()
        EventsWorker.drain_all()
        of_this_run = FlowRunFilter(id=FlowRunFilterId(any_=[flow_run_id]))
        # They are recorded in order, so the last few stand for all.
        last = set(last_task_runs)
        among_them = TaskRunFilter.model_validate({"id": {"any_": list(last)}})
        while wait_for_task_runs and last and time.monotonic() < deadline:
            runs = client.read_task_runs(flow_run_filter=of_this_run, task_run_filter=among_them)
            if sum(bool(run.state and run.state.is_final()) for run in runs) == len(last):
                return
            time.sleep(0.1)

"""Runs a flow from the command line: on the configured server, or else on an embedded one."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from regraft.errors import RegraftError, UnfinishedError
from regraft.process.ports import free_port
from regraft.tasks.servers import api_url, embedded_command, serving

_FLUSH_SECONDS = 15


def run_flow(name: str, **parameters: Any) -> str:
    """The flow's summary. Raises what the flow raised."""
    os.environ.setdefault("DO_NOT_TRACK", "1")
    module = f"regraft.flows.{name}"
    with some_server(meanwhile=lambda: import_module(module)) as is_embedded:
        try:
            state = getattr(import_module(module), name)(**parameters, return_state=True)
        except Exception as error:  # The flow's own errors come back in its state.
            raise RegraftError(
                f"Prefect could not record the run ({error!r}). `regraft status` shows what is done."
            ) from error
        if is_embedded:
            _flush(state.state_details.flow_run_id)
    if state.is_cancelled() or state.is_cancelling():
        raise UnfinishedError("the run was cancelled. Run the same command again to carry on.")
    return str(state.result())


@contextmanager
def some_server(meanwhile: Callable[[], object] = lambda: None) -> Iterator[bool]:
    """Yields whether it is an embedded one."""
    from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

    settings = get_current_settings()
    if settings.api.url:
        require_server()
        yield False
        return
    port = free_port()
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", _no_proxy()]))
    with (
        serving(embedded_command(port), port, settings.home, meanwhile),
        temporary_settings({PREFECT_API_URL: api_url(port)}),
    ):
        try:
            yield True
        finally:
            logging.disable(logging.CRITICAL)  # Prefect's background threads complain when their server goes.


def _no_proxy() -> str:
    return os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""


def require_server() -> None:
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            address = client.api_url.copy_with(userinfo=b"")
            raise RegraftError(
                f"Prefect's server at {address} does not answer ({type(error).__name__}). "
                "Start it with `regraft up`, or unset PREFECT_API_URL to run without one."
            )


def _flush(flow_run_id: Any) -> None:
    """Task runs are recorded after the fact, and a server that is stopped at once drops them."""
    from prefect.client.orchestration import get_client
    from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId, TaskRunFilter
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    from regraft.tasks.policy import last_task_runs

    deadline = time.monotonic() + _FLUSH_SECONDS
    with suppress(Exception), get_client(sync_client=True) as client:  # History is worth a wait, never a failure.
        APILogWorker.drain_all(timeout=_FLUSH_SECONDS)
        EventsWorker.drain_all(timeout=_FLUSH_SECONDS)
        of_this_run = FlowRunFilter(id=FlowRunFilterId(any_=[flow_run_id]))
        # They are recorded in order, so the last few stand for all.
        last = set(last_task_runs)
        among_them = TaskRunFilter.model_validate({"id": {"any_": list(last)}})
        while last and time.monotonic() < deadline:
            runs = client.read_task_runs(flow_run_filter=of_this_run, task_run_filter=among_them)
            if sum(bool(run.state and run.state.is_final()) for run in runs) == len(last):
                return
            time.sleep(0.1)

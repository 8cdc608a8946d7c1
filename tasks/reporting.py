"""Sends logs, artifacts, events and notifications.

The server may be down, so none of this can fail or delay the work.
"""

import contextvars
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import (
    create_image_artifact,
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.exceptions import MissingContextError
from prefect.logging.handlers import APILogHandler
from prefect.utilities.urls import url_for

from regraft.core.errors import RegraftError
from regraft.core.masking import masked, secret_values
from regraft.tasks.ending import watching_terminal

_LONGEST_LINE = 10_000
_CLOSING_SECONDS = 30
_OURS = {"from_regraft": True}

log = logging.getLogger(__name__)


class Outbox:
    """Sends reports, such as Prefect artifacts and notifications, in order and on a thread of its own.

    Of several calls that wait under one name, only the newest is made.
    """

    def __init__(self, patience: float = 10) -> None:
        """Starts the sending thread. `flush` stops waiting once a single call has taken `patience` seconds."""
        self._patience, self._busy_since = patience, math.inf
        self._names: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._calls: dict[object, tuple[contextvars.Context, Callable[[], object]]] = {}
        self._progress_ids: dict[str, UUID] = {}
        threading.Thread(target=self._serve, daemon=True).start()

    def later(self, name: object, call: Callable[[], object]) -> None:
        self._calls[name] = (contextvars.copy_context(), call)
        self._names.put(name)

    def table(self, key: str, rows: list[dict[str, str]], title: str) -> None:
        """Sends a table. Its cells are shown as text, but `title` is Markdown, so it must not hold a user's text."""
        self.later(key, lambda: create_table_artifact(rows, key=key, description=title))

    def image(self, url: str, title: str) -> None:
        self.later(title, lambda: create_image_artifact(url, description=title))

    def progress(self, name: str, share: float, description: str | None = None) -> None:
        def send() -> None:
            if name in self._progress_ids:
                update_progress_artifact(self._progress_ids[name], 100 * share, description)
            else:
                self._progress_ids[name] = cast(UUID, create_progress_artifact(100 * share, description=description))

        self.later(("progress", name), send)

    def event(self, event: str, path: object, **payload: Any) -> None:
        resource = {"prefect.resource.id": f"regraft.folder.{path}", "prefect.resource.name": str(path)}
        self.later(object(), lambda: emit_event(f"regraft.{event}", resource, payload=payload))

    def logs(self) -> None:
        self.later("logs", APILogHandler().flush)

    def flush(self) -> None:
        """Waits until all queued reports have been sent, but for no longer than `_CLOSING_SECONDS`."""
        sent = threading.Event()
        self.later(object(), sent.set)
        deadline = time.monotonic() + _CLOSING_SECONDS
        while not sent.wait(0.1) and time.monotonic() < min(deadline, self._busy_since + self._patience):
            pass

    def close(self) -> None:
        self.flush()
        self._names.put(None)

    def _serve(self) -> None:
        while (name := self._names.get()) is not None:
            if waiting := self._calls.pop(name, None):
                (context, call), self._busy_since = waiting, time.monotonic()
                try:
                    context.run(call)
                except Exception as error:  # Its text could hold a webhook's secret address.
                    log.warning("a report could not be sent (%s). The work goes on", type(error).__name__)
                self._busy_since = math.inf


class _ToPrefect(logging.Handler):
    def __init__(self, fallback: Any) -> None:
        super().__init__()
        self._fallback, self._secrets = fallback, secret_values()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            logger = get_run_logger()
        except MissingContextError:
            logger = self._fallback
        text = masked(self.format(record), self._secrets)[:_LONGEST_LINE]
        logger.log(record.levelno, "%s", text.encode(errors="replace").decode(), extra=_OURS)


def _without_our_tracebacks(record: logging.LogRecord) -> bool:
    """Logs a RegraftError as its message alone.

    Prefect would print its repr, with the stack of Prefect's own engine.
    """
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, RegraftError):
        record.exc_info, record.msg, record.args = None, "%s", (str(error),)
    return True


@contextmanager
def recorded_in_prefect(root: Path) -> Iterator[Callable[[str], None]]:
    """Names the Prefect flow run after ROOT, and sends it regraft's log, including that of child processes.

    Yields a function that logs a line to Prefect only, and not to the console.
    """
    for name in ("prefect.task_runs", "prefect.flow_runs"):
        logging.getLogger(name).addFilter(_without_our_tracebacks)
    ours, theirs = logging.getLogger("regraft"), get_run_logger()
    before = ours.handlers, ours.propagate, ours.level
    ours.handlers, ours.propagate = [*ours.handlers, _ToPrefect(theirs)], False
    ours.setLevel(logging.INFO)
    try:
        _name_after(root)
        yield partial(theirs.info, "%s", extra=_OURS)
    finally:
        ours.handlers, ours.propagate = before[:2]
        ours.setLevel(before[2])


def _name_after(root: Path) -> None:
    """Names and tags the flow run after ROOT.

    It does not use Prefect's `tags`, because tasks inherit those, and each task would then need the server to be up.
    """
    context = FlowRunContext.get()
    assert context
    assert context.flow_run
    flow_run, prefix = context.flow_run, f"{root.name}: "
    name, tags = prefix + flow_run.name.removeprefix(prefix), [*dict.fromkeys([*flow_run.tags, f"root:{root}"])]
    with suppress(Exception):  # A name is not worth a failure.
        context.client.update_flow_run(flow_run.id, name=name, tags=tags)
    if terminal := watching_terminal.get():
        terminal.started(url_for(flow_run))

"""Logs, artifacts, events and notifications. All are best effort and off the main path: the server may be down."""

import contextvars
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import (
    create_image_artifact,
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)
from prefect.events import emit_event
from prefect.exceptions import MissingContextError
from prefect.logging.handlers import APILogHandler

from regraft.errors import RegraftError

_LONGEST_LINE = 10_000
_CLOSING_SECONDS = 30

log = logging.getLogger(__name__)


class Reporter:
    """Makes its calls in order, on one thread. Of several that wait under one name, only the newest is made."""

    def __init__(self) -> None:
        self._names: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._calls: dict[object, tuple[contextvars.Context, Callable[[], object]]] = {}
        self._progress_ids: dict[str, UUID] = {}
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def later(self, name: object, call: Callable[[], object]) -> None:
        self._calls[name] = (contextvars.copy_context(), call)
        self._names.put(name)

    def table(self, key: str, rows: list[dict[str, str]], title: str) -> None:
        """`title` is Markdown, so it must not hold a user's text. Cells are shown as text."""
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

    def flush(self) -> None:
        """Waits, within reason, until all that has been said has left this machine."""
        sent = threading.Event()
        self.later(object(), APILogHandler().flush)
        self.later(object(), sent.set)
        sent.wait(_CLOSING_SECONDS)

    def close(self) -> None:
        self._names.put(None)
        self._thread.join(_CLOSING_SECONDS)

    def _serve(self) -> None:
        while (name := self._names.get()) is not None:
            if waiting := self._calls.pop(name, None):
                context, call = waiting
                try:
                    context.run(call)
                except Exception as error:  # Its text could hold a webhook's secret address.
                    log.warning("a report could not be sent (%s). The work goes on", type(error).__name__)


class _ToPrefect(logging.Handler):
    def __init__(self, fallback: Any) -> None:
        super().__init__()
        self._fallback = fallback

    def emit(self, record: logging.LogRecord) -> None:
        try:
            logger = get_run_logger()
        except MissingContextError:
            logger = self._fallback
        logger.log(record.levelno, "%s", record.getMessage()[:_LONGEST_LINE].encode(errors="replace").decode())


def _without_our_tracebacks(record: logging.LogRecord) -> bool:
    """Our errors are sentences. Prefect would print each as a repr, with the stack of its own engine."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, RegraftError):
        record.exc_info, record.msg, record.args = None, "%s", (str(error),)
    return True


@contextmanager
def logs_in_prefect() -> Iterator[None]:
    """Our loggers, which carry the children's lines too, go to the current task run or flow run."""
    for name in ("prefect.task_runs", "prefect.flow_runs"):
        logging.getLogger(name).addFilter(_without_our_tracebacks)
    ours = logging.getLogger("regraft")
    before = ours.handlers, ours.propagate, ours.level
    ours.handlers, ours.propagate = [_ToPrefect(get_run_logger())], False
    ours.setLevel(logging.INFO)
    try:
        yield
    finally:
        ours.handlers, ours.propagate = before[:2]
        ours.setLevel(before[2])

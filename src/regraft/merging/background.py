"""Work beside the watcher: a call on its own thread, and the turns that such calls take."""

import contextvars
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Background:
    """A call on a thread that does not keep the process alive: a Prefect task that waits to retry cannot be woken."""

    def __init__(self, call: Callable[[], Any], ended: threading.Event) -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self._done = threading.Event()

        def run() -> None:
            try:
                self.result = call()
            except BaseException as error:
                self.error = error
            self._done.set()
            ended.set()

        threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def wait(self) -> None:
        self._done.wait()


class Turns:
    """A turn is held for one attempt only, so that a checkpoint that waits to retry delays no other."""

    def __init__(self, limit: int, freed: threading.Event) -> None:
        self.active: set[str] = set()  # Those that have, or are about to take, a turn.
        self._limit, self._semaphore, self._freed = limit, threading.Semaphore(limit), freed

    @property
    def are_taken(self) -> bool:
        return len(self.active) >= self._limit

    @contextmanager
    def taking(self, name: str) -> Iterator[None]:
        self.active.add(name)
        try:
            with self._semaphore:
                yield
        finally:
            self.active.discard(name)
            self._freed.set()

"""Writes a checkpoint in a thread, while the loop goes on training."""

import atexit
import os
import sys
import threading
from collections.abc import Callable


class BackgroundSave:
    """The writing of one checkpoint, in a background thread.

    If the writing fails, `finish` raises the error. If `finish` is never called, the process exits with status 1
    instead.
    """

    def __init__(self, write: Callable[[], object]) -> None:
        self._error: Exception | None = None
        # Python waits for this thread before it exits.
        self._thread = threading.Thread(target=self._run, args=(write,))
        self._thread.start()
        atexit.register(self._fail_the_process)

    def finish(self) -> None:
        """Waits until the checkpoint has been written, and raises the error if writing it failed."""
        self._thread.join()
        atexit.unregister(self._fail_the_process)
        if self._error:
            raise self._error

    def _run(self, write: Callable[[], object]) -> None:
        try:
            write()
        except Exception as error:
            self._error = error

    def _fail_the_process(self) -> None:
        """Exits with status 1 if the last save failed and the loop never called `finish`.

        `os._exit` is the only way for an exit handler to set the status.
        """
        if self._error:
            sys.stdout.flush()
            print(f"error: the last checkpoint was not saved: {self._error}", file=sys.stderr, flush=True)
            os._exit(1)

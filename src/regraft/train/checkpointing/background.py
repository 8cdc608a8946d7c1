"""A save that goes on while the loop trains."""

import atexit
import os
import sys
import threading
from collections.abc import Callable


class BackgroundSave:
    def __init__(self, write: Callable[[], object]) -> None:
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(write,))  # Python waits for it before it exits.
        self._thread.start()
        atexit.register(self._fail_the_process)

    def finish(self) -> None:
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
        """The last save of a loop that never asked how it went. An exit handler has no other way to set the status."""
        if self._error:
            sys.stdout.flush()
            print(f"error: the last checkpoint was not saved: {self._error}", file=sys.stderr, flush=True)
            os._exit(1)

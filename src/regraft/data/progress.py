"""Logs the progress of a long step now and then. Log lines also reach Prefect from a child process."""

import logging
import threading
import time
from functools import partial

from regraft.core.formatting import counted

_SECONDS = 5

log = logging.getLogger(__name__)


class Meter:
    """Counts finished work, from any thread, and logs the count every few seconds."""

    def __init__(self, label: str, unit: str, total: int | None = None, *, plural: str = "") -> None:
        self._label, self._total, self._counted = label, total, partial(counted, noun=unit, plural=plural)
        self._done, self._logged_at, self._adding = 0, time.monotonic(), threading.Lock()
        log.info("%s", f"{label} {self._counted(total)}" if total else label)

    def add(self, count: int) -> None:
        with self._adding:
            self._done += count
            if time.monotonic() > self._logged_at + _SECONDS:
                self._logged_at, done, total = time.monotonic(), self._done, self._total
                log.info("%s: %s", self._label, f"{done:,} of {self._counted(total)}" if total else self._counted(done))

"""Logs the progress of a long step now and then. Log lines also reach Prefect from a child process."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from regraft.core.formatting import counted, time_left

_SECONDS = 10

log = logging.getLogger(__name__)


def megabytes_of(label: str, size: int) -> Callable[[int], None]:
    """Returns a function that takes each count of bytes done, and logs the progress if the work takes long."""
    meter = Meter(label, "MB", max(round(size / 1e6), 1), plural="MB", is_announced=False)
    return lambda count: meter.add(count / 1e6)


class Meter:
    """Counts finished work, from any thread. Every few seconds it logs the count and, given a total, the time left."""

    def __init__(
        self,
        label: str,
        unit: str,
        total: int | None = None,
        *,
        plural: str = "",
        done: float = 0,
        is_announced: bool = True,
    ) -> None:
        self._label, self._total, self._counted = label, total, partial(counted, noun=unit, plural=plural)
        self._done = self._done_before = done  # Work that an earlier run did says nothing about the speed.
        self._started = self._logged_at = time.monotonic()
        self._adding = threading.Lock()
        if is_announced:
            log.info("%s", f"{label}: {self._counted(total)}" if total else label)

    @property
    def done(self) -> float:
        return self._done

    def add(self, count: float) -> None:
        with self._adding:
            self._done += count
            if time.monotonic() > self._logged_at + _SECONDS:
                self._logged_at = time.monotonic()
                log.info("%s: %s", self._label, self._so_far())

    def _so_far(self) -> str:
        if not self._total:
            return self._counted(round(self._done))
        done = min(self._done, self._total)
        left = time_left(self._logged_at - self._started, done - self._done_before, self._total - done)
        return f"{round(done):,} of {self._counted(self._total)}{left}"

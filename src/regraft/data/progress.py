"""Says now and then how far a long step has come. As log lines, which also reach Prefect from a child."""

import logging
import threading
import time

_SECONDS = 5

log = logging.getLogger(__name__)


class Meter:
    def __init__(self, label: str, unit: str, total: int | None = None) -> None:
        self._label, self._unit, self._total = label, unit, total
        self._done, self._said, self._adding = 0, time.monotonic(), threading.Lock()
        log.info("%s", f"{label} {total:,} {unit}" if total else label)

    def add(self, count: int) -> None:
        with self._adding:
            self._done += count
            if time.monotonic() > self._said + _SECONDS:
                self._said, whole = time.monotonic(), f" of {self._total:,}" if self._total else ""
                log.info("%s: %s%s %s", self._label, f"{self._done:,}", whole, self._unit)

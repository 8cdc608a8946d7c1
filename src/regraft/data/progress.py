"""Says now and then how far a long step has come. As log lines, which also reach Prefect from a child."""

import logging
import threading
import time
from functools import partial

from regraft.core.formatting import counted

_SECONDS = 5

log = logging.getLogger(__name__)


class Meter:
    def __init__(self, label: str, unit: str, total: int | None = None, *, plural: str = "") -> None:
        self._label, self._total, self._counted = label, total, partial(counted, noun=unit, plural=plural)
        self._done, self._said, self._adding = 0, time.monotonic(), threading.Lock()
        log.info("%s", f"{label} {self._counted(total)}" if total else label)

    def add(self, count: int) -> None:
        with self._adding:
            self._done += count
            if time.monotonic() > self._said + _SECONDS:
                self._said, done, total = time.monotonic(), self._done, self._total
                log.info("%s: %s", self._label, f"{done:,} of {self._counted(total)}" if total else self._counted(done))

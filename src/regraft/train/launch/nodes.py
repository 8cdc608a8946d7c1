"""How nodes agree, through the ROOT that they share: node 0 gives orders, and the others report how theirs ended."""

import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from regraft.core.errors import RegraftError, StoppedError
from regraft.core.storage import replace_file
from regraft.train.launch.job import Batch

_BEAT_SECONDS = 0.5


class Order(BaseModel):
    format_version: Literal[1] = 1
    attempt: str
    job_id: str = ""
    resume: str | None = None  # A name under ROOT.
    batch: Batch | None = None
    verdict: Literal["finished", "unfinished", "failed"] | None = None  # Set once there will be no more attempts.


class Fault(BaseModel):
    cause: str
    out_of_memory: bool = False
    permanent: bool = False


class Nodes:
    def __init__(self, root: Path, rank: int) -> None:
        self._folder, self._rank = root / ".regraft" / "nodes", rank
        self._order = self._folder / "order.json"

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Keeps touching the order, which is how the others tell it from one that an earlier run left."""
        shutil.rmtree(self._folder, ignore_errors=True)
        done = threading.Event()

        def beat() -> None:
            while not done.wait(_BEAT_SECONDS):
                with suppress(OSError):
                    os.utime(self._order)

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def give(self, order: Order) -> None:
        replace_file(self._order, order.model_dump_json().encode())

    def current(self) -> Order | None:
        with suppress(OSError, ValidationError):
            return Order.model_validate_json(self._order.read_bytes())
        return None

    def next_order(self, last: Order | None, patience: float, stop: threading.Event) -> Order:
        """Waits for a new attempt, or for the verdict. Compares no clocks: it only looks for the file to change."""
        seen, heard, is_live = self._stamp(), time.monotonic(), last is not None
        while time.monotonic() - heard < patience:
            if (stamp := self._stamp()) != seen:
                seen, heard, is_live = stamp, time.monotonic(), True
            if is_live and (order := self.current()) and order != last:
                return order
            if stop.wait(_BEAT_SECONDS / 2):
                raise StoppedError("stopped while waiting for node 0")
        raise RegraftError(
            f"{self._folder}: no word from node 0 for {patience:g} s. Is it running, with this same folder?"
        )

    def report(self, attempt: str, fault: Fault) -> None:
        replace_file(self._folder / f"{attempt}.node-{self._rank}.json", fault.model_dump_json().encode())

    def faults(self, attempt: str) -> list[Fault]:
        reports = sorted(self._folder.glob(f"{attempt}.node-*.json"))
        return [Fault.model_validate_json(path.read_bytes()) for path in reports]

    def _stamp(self) -> int | None:
        with suppress(OSError), self._order.open("rb") as file:  # On NFS only opening it refreshes its times.
            return os.fstat(file.fileno()).st_mtime_ns
        return None

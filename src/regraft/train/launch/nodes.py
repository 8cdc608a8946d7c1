"""Coordinates the machines of a multi-node training run, through files in the run's shared folder.

Node 0 writes when to start the trainer, and the other nodes write why their trainer failed.
"""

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
    """Node 0's instruction to the other nodes: start the trainer with these settings, or stop for good."""

    format_version: Literal[1] = 1
    attempt: str
    job_id: str = ""
    resume: str | None = None  # The name of a checkpoint under ROOT.
    batch: Batch | None = None
    verdict: Literal["finished", "unfinished", "failed"] | None = None  # Set once there will be no more attempts.


class Fault(BaseModel):
    """Why the trainer failed on one node, and whether starting it again could help."""

    cause: str
    out_of_memory: bool = False
    permanent: bool = False


class Nodes:
    """Reads and writes, for one node, the files through which the nodes of a training run coordinate."""

    def __init__(self, root: Path, rank: int) -> None:
        self._folder, self._rank = root / ".regraft" / "nodes", rank
        self._order = self._folder / "order.json"

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Keeps updating the time of order.json, node 0's instruction to the other nodes, during the `with` block.

        The other nodes can then tell that node 0 is running, and that the file is not left over from an earlier run.
        """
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
        """Waits for an instruction from node 0 other than `last`, and returns it.

        Raises if the modification time of order.json does not change for `patience` seconds. The nodes' clocks may
        differ, so that time is never compared with this node's clock.
        """
        seen, heard, is_live = self._stamp(), time.monotonic(), last is not None
        while time.monotonic() - heard < patience:
            if (stamp := self._stamp()) != seen:
                seen, heard, is_live = stamp, time.monotonic(), True
            if is_live and (order := self.current()) and order != last:
                return order
            if stop.wait(_BEAT_SECONDS / 2):
                raise StoppedError("stopped while waiting for node 0")
        raise RegraftError(
            f"{self._folder}: no word from node 0 for {patience:g} s. "
            "Is node 0 running, with the same output_dir? To wait longer, raise train.join_seconds."
        )

    def report(self, attempt: str, fault: Fault) -> None:
        replace_file(self._folder / f"{attempt}.node-{self._rank}.json", fault.model_dump_json().encode())

    def faults(self, attempt: str) -> list[Fault]:
        reports = sorted(self._folder.glob(f"{attempt}.node-*.json"))
        return [Fault.model_validate_json(path.read_bytes()) for path in reports]

    def _stamp(self) -> int | None:
        # On NFS, a file's times are refreshed only when it is opened.
        with suppress(OSError), self._order.open("rb") as file:
            return os.fstat(file.fileno()).st_mtime_ns
        return None

"""Shows that a run is at work on a destination, so that a second run is refused while the first lives.

A lock cannot reach across machines, so the run rewrites a small file there every few seconds.
"""

import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from regraft.core.errors import InputError, RegraftError
from regraft.core.keys import key_of
from regraft.core.process.pool import call_in_child
from regraft.run.locks import held_locks, lock_in
from regraft.stages.destinations.json_files import JsonFile, read_json_file
from regraft.stages.destinations.settings import hub_repository
from regraft.stages.destinations.store import Store
from regraft.stages.destinations.transfer import reaching

LEASE = ".regraft-lease.json"
LOCK = "sending-"  # The lease's holder has a lock under ROOT whose name starts with this.
_BEAT_SECONDS = 10.0
_BEATS_MISSED = 3.5  # A holder on another machine that misses this many is gone.
_SURELY_OLD_SECONDS = 600  # Far more than two machines' clocks differ by.

log = logging.getLogger(__name__)


class Lease(JsonFile):
    holder: str
    machine: str
    process: int
    place: str  # A hash of the run's folder, since the destination may be public.
    time: float = 0.0


def place_key(root: Path) -> str:
    return key_of(os.path.realpath(root))


def refuse_if_in_use(store: Store, root: Path) -> None:
    """Raises if a living run in another folder, or on another machine, holds the destination."""
    lease = None if hub_repository(store.url) else read_json_file(store, LEASE, Lease)
    if lease is None or any(held_locks(root, LOCK + lease.holder)):
        return
    if lease.machine == _this_machine() and lease.place == place_key(root):
        return
    if time.time() - lease.time < _SURELY_OLD_SECONDS and _is_alive(store, lease):
        raise InputError(
            f"{store.url}: another run is writing to it now. Name a new destination for this run, "
            "or, if this run is to carry that one on, stop that one first."
        )
    if store.size(LEASE):
        store.change({}, [LEASE])


@contextmanager
def holding(root: Path, urls: list[str]) -> Iterator[None]:
    """Keeps other runs from writing to these destinations, by renewing a lease file in each until the block ends.

    A hub repository gets none, since every rewrite of the lease would be a commit.
    """
    lease = Lease(holder=uuid.uuid4().hex, machine=_this_machine(), process=os.getpid(), place=place_key(root))
    stop, threads = threading.Event(), []
    with ExitStack() as stack:
        with suppress(OSError):  # A watch may start before ROOT is there.
            stack.enter_context(lock_in(root, LOCK + lease.holder, root))
        for url in (url for url in urls if not hub_repository(url)):
            threads.append(threading.Thread(target=_hold, args=(url, root, lease, stop), daemon=True))
            threads[-1].start()
        try:
            yield
        finally:
            stop.set()
            for thread in threads:
                thread.join(_BEAT_SECONDS)


def _hold(url: str, root: Path, lease: Lease, stop: threading.Event) -> None:
    if url.startswith("/"):
        _beat(url, root, lease, stop)
        return
    with suppress(RegraftError):  # In a child, so that the flow never loads a store's client.
        call_in_child(url, partial(_beat, url, root, lease), stop)


def _beat(url: str, root: Path, lease: Lease, stop: threading.Event | None = None) -> None:
    """Rewrites this run's lease file at the destination until `stop` is set, and then removes it.

    A failed write is ignored, because the next upload will meet and report the same fault.
    """
    stop = stop or threading.Event()
    try:
        while True:
            with suppress(RegraftError), reaching(url) as store:
                refuse_if_in_use(store, root)
                store.change({LEASE: lease.model_copy(update={"time": time.time()}).to_bytes()})
            if stop.wait(_BEAT_SECONDS):
                return
    finally:
        with suppress(RegraftError), reaching(url) as store:
            if (there := read_json_file(store, LEASE, Lease)) and there.holder == lease.holder:
                store.change({}, [LEASE])


def _is_alive(store: Store, lease: Lease) -> bool:
    if lease.machine == _this_machine():
        with suppress(psutil.Error):
            process = psutil.Process(lease.process)
            return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= lease.time + 1
        return False
    patience = _BEATS_MISSED * _BEAT_SECONDS
    log.info("%s: another machine has just written here. Waiting up to %g s to see if it is gone", store.url, patience)
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        time.sleep(_BEAT_SECONDS / 10)
        if (now := read_json_file(store, LEASE, Lease)) != lease:
            return now is not None
    return False


def _this_machine() -> str:
    """Returns a key of this boot and PID namespace. Two processes with the same key can look up each other's ids."""
    return key_of([Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")])

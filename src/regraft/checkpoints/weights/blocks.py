"""Writes, hashes and reads back files in blocks, which threads can take in any order."""

import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import xxhash

from regraft.checkpoints.weights.compute import scratch
from regraft.checkpoints.weights.direct import open_blocks
from regraft.checkpoints.weights.tensors import SourceFile
from regraft.core.storage import drop_from_cache

BLOCK_BYTES = 1 << 20  # Part of the manifest's format: a file's hash depends on it.
THREADS = min(max(2 * (os.cpu_count() or 1), 4), 8)  # About half of the threads are waiting for the disk at any moment.
_REPORT_SECONDS = 0.25

Progress = Callable[[int, int], None]  # Called with the bytes done and the total.
Advance = Callable[[int], None]  # Called with how many more bytes are done.
# Called with a block's offset and a buffer, which it fills with the block.
BlockWork = Callable[[int, memoryview], None]


@dataclass(frozen=True)
class FileRecord:
    """A file's size and hash, as a manifest records them."""

    size: int
    hash: str  # xxh3-128 of the blocks' xxh3-128 digests, end to end.


def counting(total: int, progress: Progress | None) -> Advance:
    """Returns a function that adds up finished bytes, and reports the sum and `total` to `progress`."""
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        done = min(total, done + size)
        if progress:
            progress(done, total)

    return advance


def record_of_bytes(content: bytes) -> FileRecord:
    return record_of_digests(len(content), [block_digests(content)])


def block_digests(content: bytes) -> bytes:
    view, starts = memoryview(content), range(0, len(content), BLOCK_BYTES)
    return b"".join(xxhash.xxh3_128_digest(view[start : start + BLOCK_BYTES]) for start in starts)


def record_of_file(path: Path, advance: Advance = lambda size: None) -> FileRecord:
    """Returns the size and hash of a file. It reads the disk itself, and not the page cache."""
    drop_from_cache(path)
    with open_blocks(path) as file:
        return hash_blocks(path.stat().st_size, lambda: file.read, advance)


def record_of_cached_file(path: Path) -> FileRecord:
    """Returns the size and hash of a file. It reads through the page cache, so it says nothing about the disk."""
    file = SourceFile(path)
    return hash_blocks(file.size, lambda: file.read_into, lambda size: None)


def hash_blocks(size: int, new_worker: Callable[[], BlockWork], advance: Advance) -> FileRecord:
    """Fills every block of a file of `size` bytes as `process_blocks` does, and returns the file's size and hash."""
    digests = bytearray(16 * -(-size // BLOCK_BYTES))

    def new_hashing_worker() -> BlockWork:
        fill = new_worker()

        def fill_and_hash(offset: int, block: memoryview) -> None:
            fill(offset, block)
            place = 16 * (offset // BLOCK_BYTES)
            digests[place : place + 16] = xxhash.xxh3_128_digest(block)

        return fill_and_hash

    process_blocks(size, new_hashing_worker, advance, THREADS)
    return record_of_digests(size, [digests])


def process_blocks(size: int, new_worker: Callable[[], BlockWork], advance: Advance, most_threads: int) -> None:
    """Fills every 1 MiB block of a stream of `size` bytes, in threads.

    Each thread calls `new_worker` once. That returns a function which fills a buffer with the block at an offset, for
    example by reading the block, or by computing and writing it.
    """
    offsets = range(0, size, BLOCK_BYTES)
    waiting, taking, halt = iter(offsets), threading.Lock(), threading.Event()
    failures: list[BaseException] = []
    reached = 0

    def work() -> None:
        nonlocal reached
        try:
            worker, buffer = new_worker(), scratch(BLOCK_BYTES)
            while not halt.is_set():
                with taking:
                    offset = reached = next(waiting, size)
                if offset == size:
                    return
                worker(offset, buffer[: size - offset])
        except BaseException as error:
            failures.append(error)
            halt.set()

    if len(offsets) == 1:  # Starting a thread would take longer than one block does.
        work()
    threads = [threading.Thread(target=work) for _ in range(min(most_threads, len(offsets))) if len(offsets) > 1]
    reported = 0
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive():
                thread.join(_REPORT_SECONDS)
                newly_done = reached - reported
                reported += newly_done
                advance(newly_done)
    finally:
        halt.set()
        for thread in threads:
            if thread.is_alive():
                thread.join()
    if failures:
        raise failures[0]
    advance(size - reported)


def record_of_digests(size: int, digests: Iterable[bytes | bytearray]) -> FileRecord:
    return FileRecord(size, xxhash.xxh3_128_hexdigest(b"".join(digests)))

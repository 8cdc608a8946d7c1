"""Reads and writes files with O_DIRECT, bypassing the page cache, where the file system allows it.

Bypassing the page cache saves a copy, and leaves the cache to the residual and the trainer's data. It also makes sure
that reading an output back really reads the disk.
"""

import ctypes
import errno
import mmap
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from regraft.core.errors import TransientError

_ALIGNMENT = 4096
_SYNC_FILE_RANGE_WRITE = 2
_SHORTEST_DIRECT_READ, _LONGEST_DIRECT_READ = 1 << 17, 1 << 21
_PROBES = 32
_libc = ctypes.CDLL(None, use_errno=True)


class BlockFile:
    """A file that is read or written with O_DIRECT, bypassing the page cache. Buffers and offsets must be page-aligned.

    A block that O_DIRECT cannot take, such as the file's short last block, goes through the page cache.
    """

    def __init__(self, path: Path, cached: int, direct: int | None) -> None:
        self._path, self._cached, self._direct = path, cached, direct

    def reserve(self, size: int) -> None:
        """Allocates `size` bytes of disk space for the file before anything is written to it.

        Several threads can then write to the file at once, and a full disk or quota is reported at the start.
        """
        # os.posix_fallocate is avoided, because it writes to every block where the file system cannot allocate.
        if hasattr(_libc, "fallocate") and _libc.fallocate(self._cached, 0, ctypes.c_int64(0), ctypes.c_int64(size)):
            number = ctypes.get_errno()
            if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise OSError(number, os.strerror(number))

    def write(self, offset: int, block: memoryview) -> None:
        done = self._try_direct(offset, block, writing=True)
        if done == len(block):
            return
        while done < len(block):
            done += os.pwritev(self._cached, [block[done:]], offset + done)
        start_writing(self._cached, offset, done)

    def read(self, offset: int, block: memoryview) -> None:
        done = self._try_direct(offset, block, writing=False)
        while done < len(block):
            got = os.preadv(self._cached, [block[done:]], offset + done)
            if not got:
                raise TransientError(
                    f"{self._path}: shrank while it was read. Is something still writing it? "
                    "Run the command again when the file is complete."
                )
            done += got

    def sync(self) -> None:
        os.fsync(self._cached)

    def _try_direct(self, offset: int, block: memoryview, *, writing: bool) -> int:
        if (direct := self._direct) is None or len(block) % _ALIGNMENT:
            return 0
        try:
            return (os.pwritev if writing else os.preadv)(direct, [block], offset)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._direct = None
            return 0


def start_writing(descriptor: int, offset: int, size: int) -> None:
    """Has the disk start on a range that was written to the page cache, so that the closing fsync finds little left."""
    if hasattr(_libc, "sync_file_range"):
        _libc.sync_file_range(descriptor, ctypes.c_int64(offset), ctypes.c_int64(size), _SYNC_FILE_RANGE_WRITE)


@contextmanager
def open_blocks(path: Path, *, create: bool = False) -> Iterator[BlockFile]:
    with path.open("xb" if create else "rb", buffering=0) as file, ExitStack() as stack:
        direct = None
        with suppress(OSError, AttributeError):
            direct = os.open(path, (os.O_WRONLY if create else os.O_RDONLY) | os.O_DIRECT)
            stack.callback(os.close, direct)
        yield BlockFile(path, file.fileno(), direct)


class UncachedReader:
    """Reads long ranges of a file straight from the disk, through an aligned buffer for each thread."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._local = descriptor, threading.local()
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def unless_cached(cls, descriptor: int, size: int) -> "UncachedReader | None":
        """Returns a reader that bypasses the page cache for an open file.

        Returns None if most of the file is already in the page cache, or if the system does not support O_DIRECT.
        """
        with suppress(OSError, AttributeError, ValueError):
            if _cached_share(descriptor, size) < 0.5:
                # Opened through its descriptor, so that it is the same file even if another file now has its name.
                return cls(os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT))
        return None

    def read_into(self, offset: int, buffer: memoryview) -> bool:
        """Fills `buffer` with the file's bytes from `offset` on, bypassing the page cache.

        Returns False if it could not. The caller must then do an ordinary read, which also reports any error.
        """
        if not _SHORTEST_DIRECT_READ <= len(buffer) <= _LONGEST_DIRECT_READ:
            return False
        if not hasattr(self._local, "aligned"):
            self._local.aligned = memoryview(mmap.mmap(-1, _LONGEST_DIRECT_READ + 2 * _ALIGNMENT, mmap.MAP_PRIVATE))
        skip = offset % _ALIGNMENT
        end = skip + len(buffer)
        with suppress(OSError):
            if os.preadv(self._descriptor, [self._local.aligned[: end + -end % _ALIGNMENT]], offset - skip) >= end:
                buffer[:] = self._local.aligned[skip:end]
                return True
        return False


def _cached_share(descriptor: int, size: int) -> float:
    """Returns the share of a file that is in the page cache, estimated from a few pages spread over the file."""
    with mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY) as mapped:
        start, resident, found = ctypes.addressof(ctypes.c_char.from_buffer(mapped)), ctypes.c_ubyte(), 0
        for probe in range(_PROBES):
            page = size * (2 * probe + 1) // (2 * _PROBES) // mmap.PAGESIZE
            _libc.mincore(ctypes.c_void_p(start + page * mmap.PAGESIZE), ctypes.c_size_t(1), ctypes.byref(resident))
            found += resident.value & 1
    return found / _PROBES

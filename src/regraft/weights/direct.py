"""Block I/O that goes straight to the disk where the file system allows it.

Going round the page cache saves a copy, leaves the cache to the residual and the trainer's data, and makes a
read-back a real one.
"""

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from regraft.errors import PassingError

_ALIGNMENT = 4096
_SYNC_FILE_RANGE_WRITE = 2
_libc = ctypes.CDLL(None, use_errno=True)


class BlockFile:
    """Takes page-aligned buffers and offsets. What cannot go direct, such as a file's tail, goes through the cache."""

    def __init__(self, path: Path, cached: int, direct: int | None) -> None:
        self._path, self._cached, self._direct = path, cached, direct

    def reserve(self, size: int) -> None:
        """Allocate all blocks at once: writes can then run side by side, and a full quota shows early."""
        # Not os.posix_fallocate: where the file system cannot do it, that writes to every block.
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
        if hasattr(_libc, "sync_file_range"):  # Start the disk now, so that the closing fsync finds little left.
            _libc.sync_file_range(self._cached, ctypes.c_int64(offset), ctypes.c_int64(done), _SYNC_FILE_RANGE_WRITE)

    def read(self, offset: int, block: memoryview) -> None:
        done = self._try_direct(offset, block, writing=False)
        while done < len(block):
            got = os.preadv(self._cached, [block[done:]], offset + done)
            if not got:
                raise PassingError(f"{self._path}: shrank while it was read. Is something still writing it?")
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


@contextmanager
def open_blocks(path: Path, *, create: bool = False) -> Iterator[BlockFile]:
    with path.open("xb" if create else "rb", buffering=0) as file, ExitStack() as stack:
        direct = None
        with suppress(OSError, AttributeError):
            direct = os.open(path, (os.O_WRONLY if create else os.O_RDONLY) | os.O_DIRECT)
            stack.callback(os.close, direct)
        yield BlockFile(path, file.fileno(), direct)

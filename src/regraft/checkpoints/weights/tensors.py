"""The one interface for reading tensors: any range of a tensor's values is read into the caller's buffer."""

import math
import os
import resource
import weakref
from abc import ABC, abstractmethod
from pathlib import Path

from regraft.checkpoints.weights.direct import UncachedReader
from regraft.checkpoints.weights.dtypes import DType
from regraft.core.errors import TransientError

Shape = tuple[int, ...]


_kept_open: set[int] = set()


class SourceFile:
    """A weight file that is open for reading. Replacing the file on the disk never mixes two versions in the reads.

    The file normally stays open while its tensors are in use, so replacing it on the disk does not affect the reads.
    Once such files take a quarter of the process's limit on open files, each further file is reopened for every read.
    """

    def __init__(self, path: Path) -> None:
        self.path, descriptor = path, os.open(path, os.O_RDONLY)
        self._version = _version_of(descriptor)
        self.size, self._descriptor = self._version[0], None
        self._uncached: UncachedReader | None = None
        if len(_kept_open) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:
            _kept_open.add(descriptor)
            weakref.finalize(self, _close, descriptor)
            self._descriptor = descriptor
        else:
            os.close(descriptor)

    def read_once(self) -> None:
        """Makes reads of this file bypass the page cache.

        Caching a file that is read only once would push out files that are read again, such as the residual.
        """
        if self._descriptor is not None:
            self._uncached = UncachedReader.unless_cached(self._descriptor, self.size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if self._uncached and self._uncached.read_into(offset, buffer):
            return
        descriptor = os.open(self.path, os.O_RDONLY) if self._descriptor is None else self._descriptor
        try:
            if self._descriptor is None and _version_of(descriptor) != self._version:
                raise TransientError(
                    f"{self.path}: changed while it was read. Is something still writing it? "
                    "Run the command again when the file is complete."
                )
            while buffer:
                if not (got := os.preadv(descriptor, [buffer], offset)):
                    raise TransientError(
                        f"{self.path}: shrank while it was read. Is something still writing it? "
                        "Run the command again when the file is complete."
                    )
                buffer, offset = buffer[got:], offset + got
        except OSError as error:
            error.filename = str(self.path)
            raise
        finally:
            if self._descriptor is None:
                os.close(descriptor)

    def read(self, offset: int, size: int) -> bytearray:
        content = bytearray(size)
        self.read_into(offset, memoryview(content))
        return content


def _version_of(descriptor: int) -> tuple[int, int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns, status.st_ino


def _close(descriptor: int) -> None:
    _kept_open.discard(descriptor)
    os.close(descriptor)


class Tensor(ABC):
    """A tensor whose values are read on demand, in row-major order. `origin` is the file to name in an error."""

    __slots__ = ("count", "dtype", "origin", "shape")

    def __init__(self, dtype: DType, shape: Shape, origin: Path) -> None:
        self.dtype, self.shape, self.origin = dtype, shape, origin
        self.count = math.prod(shape)

    @abstractmethod
    def read_into(self, start: int, buffer: memoryview) -> None:
        """Fills `buffer` with the values from flat index `start` on. Several threads may call this at once."""

    def read(self, start: int, count: int) -> bytearray:
        content = bytearray(count * self.dtype.size)
        self.read_into(start, memoryview(content))
        return content


Tensors = dict[str, Tensor]


class StoredTensor(Tensor):
    """A tensor whose values lie end to end in a file."""

    __slots__ = ("file", "offset")

    def __init__(self, dtype: DType, shape: Shape, file: SourceFile, offset: int) -> None:
        # Tensor.__init__ is not called, to save time: this runs for each of up to half a million tensors.
        self.dtype, self.shape, self.origin, self.count = dtype, shape, file.path, math.prod(shape)
        self.file, self.offset = file, offset

    def read_into(self, start: int, buffer: memoryview) -> None:
        self.file.read_into(self.offset + start * self.dtype.size, buffer)

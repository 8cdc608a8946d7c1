"""The one interface through which tensor values are read: any run of them, into the caller's buffer."""

import math
import os
import weakref
from abc import ABC, abstractmethod
from pathlib import Path

from regraft.errors import TransientError
from regraft.weights.direct import UncachedReader
from regraft.weights.dtypes import DType

Shape = tuple[int, ...]


class SourceFile:
    """A file that stays open while its tensors are in use, so that all of them come from one version of it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.size = os.fstat(self.descriptor).st_size
        self._uncached: UncachedReader | None = None

    def read_once(self) -> None:
        """Says that the file will be streamed a single time, so that caching it would only push out what is reused."""
        self._uncached = UncachedReader.unless_cached(self.descriptor, self.size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if self._uncached and self._uncached.read_into(offset, buffer):
            return
        while buffer:
            try:
                got = os.preadv(self.descriptor, [buffer], offset)
            except OSError as error:
                error.filename = str(self.path)
                raise
            if not got:
                raise TransientError(f"{self.path}: shrank while it was read. Is something still writing it?")
            buffer, offset = buffer[got:], offset + got

    def read(self, offset: int, size: int) -> bytearray:
        content = bytearray(size)
        self.read_into(offset, memoryview(content))
        return content


class Tensor(ABC):
    """Values in row-major order. `origin` is the file to name in an error."""

    __slots__ = ("count", "dtype", "origin", "shape")

    def __init__(self, dtype: DType, shape: Shape, origin: Path) -> None:
        self.dtype, self.shape, self.origin = dtype, shape, origin
        self.count = math.prod(shape)

    @abstractmethod
    def read_into(self, start: int, buffer: memoryview) -> None:
        """Fill `buffer` with the values from flat index `start` on. Safe to call from several threads."""

    def read(self, start: int, count: int) -> bytearray:
        content = bytearray(count * self.dtype.size)
        self.read_into(start, memoryview(content))
        return content


Tensors = dict[str, Tensor]


class StoredTensor(Tensor):
    """Values that lie end to end in a file."""

    __slots__ = ("file", "offset")

    def __init__(self, dtype: DType, shape: Shape, file: SourceFile, offset: int) -> None:
        # Not through Tensor's own: this runs for each of up to half a million tensors.
        self.dtype, self.shape, self.origin, self.count = dtype, shape, file.path, math.prod(shape)
        self.file, self.offset = file, offset

    def read_into(self, start: int, buffer: memoryview) -> None:
        self.file.read_into(self.offset + start * self.dtype.size, buffer)

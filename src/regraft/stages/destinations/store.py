"""The interface to a place that files are uploaded to: a folder, a bucket or a hub repository."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from regraft.core.masking import masked


class Stored(NamedTuple):
    size: int
    version: str  # Changes with the content. Empty if the store has no such thing.


class Store(ABC):
    """A place that files are uploaded to.

    File names are relative to `url`, and the empty folder name stands for `url` itself.
    """

    def __init__(self, url: str) -> None:
        self.url = url

    @abstractmethod
    def entries(self) -> list[str]:
        """Returns the names of the files and folders at the top level of the destination."""

    @abstractmethod
    def listing(self, folder: str) -> dict[str, Stored]:
        """Returns the size and version of every file under `folder`, by its path relative to that folder."""

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> bytes: ...

    @abstractmethod
    def size(self, name: str) -> int | None:
        """Returns a file's size, or None if there is no such file."""

    @abstractmethod
    def change(self, put: Mapping[str, Path | bytes], remove: Collection[str] = ()) -> None: ...

    def prove_writable(self) -> None:
        name, content = f".regraft-probe-{os.urandom(8).hex()}", os.urandom(16)
        self.change({name: content})
        kept = self.read(name, 0, len(content))
        self.change({}, [name])
        if kept != content:
            raise OSError("what was written there came back changed")


def inside(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder and name else folder or name


def cause_of(error: BaseException) -> str:
    """Returns the error of a storage client as one line with no secrets.

    The client's own message can quote a signed URL, or a key.
    """
    text = " ".join(word.partition("?")[0] if "://" in word else word for word in str(error).split())
    return f"{type(error).__name__}: {masked(text)[:400]}"

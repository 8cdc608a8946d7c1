"""The interface that every kind of destination has."""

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
    """A destination. File names are relative to `url`, and the folder with the empty name is its top."""

    def __init__(self, url: str) -> None:
        self.url = url

    @abstractmethod
    def entries(self) -> list[str]:
        """The files and folders at the top."""

    @abstractmethod
    def listing(self, folder: str) -> dict[str, Stored]:
        """Every file under `folder`, by its name there."""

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
    """Returns a client's error as one line with no secrets.

    A client's own words can quote a signed address, or a key.
    """
    text = " ".join(word.partition("?")[0] if "://" in word else word for word in str(error).split())
    return f"{type(error).__name__}: {masked(text)[:400]}"

"""The marks under ROOT/.regraft/marks-v1.

A mark is an empty file named `MODEL@KIND@KEY`. Marks hold the facts that a deletion depends on. They are empty so that
they can be made on a full disk, which is just when clean-up is needed. All other facts are in each model's record.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from regraft.core.storage import sync

MARKS_FOLDER = ".regraft/marks-v1"

MarkKind = Literal[
    "damaged",  # The graft failed a read-back. The key names its manifest.
    "read-back",  # The graft passed a read-back. The key names its manifest and its files.
    "finite",  # The checkpoint holds no NaN or infinity. The key is its fingerprint.
    "diverged",  # It does hold some. One key is its fingerprint, and one is the key of a copy of it in the backup.
    "cleaned",  # The checks for deleting the checkpoint's own files have passed. The key is their fingerprint.
    "earned",  # That deletion is under way. The key names the graft, and says whether it has an undo record.
    "deleting",  # One mark for each file that this deletion removes. The key covers its name, size and time.
    "left",  # One mark for each file that stays and might be taken for the weights. The key covers its name and size.
    "pruned",  # Retention has decided to delete the graft. The key is the fingerprint of its checkpoint.
    "pruning",  # As `deleting`, for the files of the graft and of its undo record.
]


class Marks:
    """The marks of a run as they were when this object was made, with the changes that were made through it."""

    def __init__(self, root: Path, only: str = "") -> None:
        """Reads the marks under `root`. If `only` is given, it names the one model whose marks are needed."""
        self.root = root
        self._folder = root / MARKS_FOLDER
        self._keys: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        with suppress(FileNotFoundError):
            for mark in os.listdir(self._folder):
                if mark.startswith(only) and mark.count("@") >= 2:
                    name, kind, key = mark.rsplit("@", 2)
                    self._keys[name][kind].add(key)

    def keys(self, name: str, kind: MarkKind) -> set[str]:
        return self._keys.get(name, {}).get(kind, set())

    def names(self, kind: MarkKind | None = None) -> set[str]:
        """Returns the names of the models that have a mark of this kind, or of any kind."""
        return {name for name in self._keys if kind is None or self.keys(name, kind)}

    def files(self, name: str) -> Iterator[tuple[str, str, Path]]:
        """Yields the kind, the key and the path of each mark of a model, also of kinds that only release 0.1 wrote."""
        for kind, keys in self._keys.get(name, {}).items():
            for key in keys:
                yield kind, key, self._path(name, kind, key)

    def mark(self, name: str, kind: MarkKind, *keys: str) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for key in keys:
            self._path(name, kind, key).touch()
            self._keys[name][kind].add(key)
        sync(self._folder)

    def forget(self, name: str, *kinds: str) -> None:
        for kind in kinds:
            for key in self._keys[name].pop(kind, ()):
                self._path(name, kind, key).unlink(missing_ok=True)

    def forget_all_of(self, name: str, but: Iterable[MarkKind] = ()) -> None:
        self.forget(name, *self._keys[name].keys() - {*but})

    def _path(self, name: str, kind: str, key: str) -> Path:
        return self._folder / f"{name}@{kind}@{key}"

"""ROOT/.regraft: locks, and marks for what the checkpoints themselves cannot show.

A mark is a file named `CHECKPOINT@KIND@KEY`. Most are empty, so that they can be made on a full disk, which is just
when clean-up is needed.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, cast

from regraft.core.errors import BusyError
from regraft.core.keys import Key
from regraft.core.storage import locked, sync

MarkKind = Literal[
    "failed",  # A permanent error. The key covers all inputs and settings; the file holds the message.
    "damaged",  # The graft failed a read-back. The key names its manifest.
    "read-back",  # The graft passed one. The key names its manifest and its files.
    "finite",  # All of its values were read, and are numbers. The key is its fingerprint.
    "diverged",  # Or they are not. A second key is the one that a copy in the backup would have.
    "cleaned",  # Deleting the checkpoint's own files was earned. The key is their fingerprint.
    "earned",  # It is not finished. The key says what stands for the files: a graft, with its record or not.
    "deleting",  # One for each file that is to go. The key covers its name, size and time.
    "left",  # One for each file that stays and might be taken for the weights. The key covers its name and size.
    "pruned",  # Deleting the graft was decided. The key is its checkpoint's fingerprint.
    "pruning",  # As `deleting`, for the files of the graft and its undo record.
    "launched",  # Training was started. The key covers its settings; the file holds the batch in use.
    "finished",  # Training reached its end here. The key covers its settings.
    "identity",  # The key is the id under which the run's destinations know it.
    "exporting",  # Grafts are to be exported. The key says which, to what types, and what judges them.
    "publishing",  # Grafts are to be published. The key covers where, and which.
    "backing-up",  # The resume checkpoint is to be backed up. The key covers where.
    "published",  # The key covers the destination, the graft and its scores; the file holds the receipt.
    "backed-up",  # The key covers the destination and the checkpoint's files; the file holds the receipt.
    "undo-backed-up",  # The same of its undo record,
    "weights-backed-up",  # of its files without the optimizer,
    "graft-backed-up",  # of its graft,
    "files-backed-up",  # and of other files: the user's, the generated texts, or the copy of an input.
    "head",  # The key is that of the backup's newest checkpoint, when this run last sent or fetched one.
    "restoring",  # The newest checkpoint has been fetched from the backup, and the older ones are still to come.
    "restored",  # The key covers its fingerprint here, and the one that the backup knows it by.
]
RUN = "run"  # The name for marks that concern no one checkpoint.


class Markers:
    """The marks as they were when it was made, or last changed through it."""

    def __init__(self, root: Path, only: str = "") -> None:
        """`only` names the one checkpoint whose marks are needed."""
        self.root = root
        self._folder = root / ".regraft" / "marks-v1"
        self._keys: dict[tuple[str, str], set[str]] = defaultdict(set)
        with suppress(FileNotFoundError):
            for mark in os.listdir(self._folder):
                if mark.startswith(only) and mark.count("@") >= 2:
                    name, kind, key = mark.rsplit("@", 2)
                    self._keys[name, kind].add(key)

    def keys(self, name: str, kind: MarkKind) -> set[str]:
        return self._keys.get((name, kind), set())

    def find(self, name: str, kind: MarkKind, key: Key) -> str | None:
        """The spelling of `key` that is marked, if any."""
        return next((each for each in key.spellings if each in self.keys(name, kind)), None)

    def names(self, kind: MarkKind) -> set[str]:
        return {name for (name, found), keys in self._keys.items() if found == kind and keys}

    def text(self, name: str, kind: MarkKind, key: str) -> str:
        with suppress(FileNotFoundError):
            return self._path(name, kind, key).read_text(errors="replace")
        return ""

    def time_ns(self, name: str, kind: MarkKind) -> int:
        """When the newest such mark was made; 0 if there is none."""
        with suppress(FileNotFoundError):
            return max((self._path(name, kind, key).stat().st_mtime_ns for key in self.keys(name, kind)), default=0)
        return 0

    def mark(self, name: str, kind: MarkKind, key: str, text: str = "") -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._path(name, kind, key).write_text(text, errors="backslashreplace")
        sync(self._folder)
        self._keys[name, kind].add(key)

    def mark_all(self, name: str, kind: MarkKind, keys: Iterable[str]) -> None:
        for key in (keys := list(keys)):
            self._path(name, kind, key).touch()
            self._keys[name, kind].add(key)
        if keys:
            sync(self._folder)

    def forget(self, name: str, *kinds: MarkKind) -> None:
        for kind in kinds:
            for key in self._keys.pop((name, kind), ()):
                self._path(name, kind, key).unlink(missing_ok=True)

    def keep_only(self, name: str, kind: MarkKind, key: str) -> None:
        for other in self.keys(name, kind) - {key}:
            self._path(name, kind, other).unlink(missing_ok=True)
            self._keys[name, kind].discard(other)

    def forget_all(self) -> None:
        for name, kind in list(self._keys):
            self.forget(name, cast(MarkKind, kind))

    def _path(self, name: str, kind: MarkKind, key: str) -> Path:
        return self._folder / f"{name}@{kind}@{key}"


WATCH_LOCK = "watch-"  # Each merge that watches ROOT holds one that starts so.


def trainer_lock(node: int = 0) -> str:
    return f"trainer-{node}"


@contextmanager
def lock_in(root: Path, name: str, subject: object, *, wait: bool = False) -> Iterator[int]:
    """The lock of a checkpoint, by its name, or of a role such as `trainer`."""
    for folder in (".regraft", ".regraft/locks", ".regraft/marks-v1"):
        (root / folder).mkdir(exist_ok=True)
    with locked(root / ".regraft" / "locks" / name, subject, wait=wait) as descriptor:
        yield descriptor


def is_held(root: Path, name: str) -> bool:
    try:
        with suppress(OSError), lock_in(root, name, name):  # Whoever needs the lock reports an OSError.
            pass
    except BusyError:
        return True
    return False


def held_locks(root: Path, prefix: str = "") -> Iterator[str]:
    for path in sorted(root.glob(f".regraft/locks/{prefix}*")):
        try:
            with locked(path, path):
                pass
        except BusyError:
            yield path.name

"""The list of files that a deletion may remove: one mark for each, made when the deletion's checks have passed.

A mark covers the file's name, size and time. A file that differs in any of the three is another file, and stays.
"""

import os
import stat
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from regraft.core.keys import key_of
from regraft.run.marks import Marks

ListKind = Literal["deleting", "pruning"]
Listing = dict[str, str]  # Each file's key, by its name in the checkpoint's folder.


def listing_of(folder: Path, names: Iterable[str]) -> Listing:
    """Returns a key of each named file's name, size and time.

    Files that are missing, or reached through a symlink, are left out.
    """
    listing, real_folder = {}, folder.resolve()
    for name in names:
        with suppress(FileNotFoundError, NotADirectoryError):
            status = os.lstat(path := real_folder / name)
            if stat.S_ISREG(status.st_mode) and path.resolve() == path:
                listing[name] = key_of([name, status.st_size, status.st_mtime_ns])
    return listing


def write_down(marks: Marks, kind: ListKind, name: str, listing: Mapping[str, str]) -> None:
    """Stores the list of a model's files that are to be deleted, as one mark each, in place of any earlier list."""
    marks.forget(name, kind)
    marks.mark(name, kind, *listing.values())


def unfinished_deletion(keys: Collection[str], folder: Path, names: Iterable[str]) -> tuple[str, ...]:
    """Returns the files that an interrupted deletion had listed and did not reach.

    If it had deleted no file yet, none are returned, so that the deletion is planned afresh.
    """
    if not keys:
        return ()
    listed = tuple(name for name, key in listing_of(folder, names).items() if key in keys)
    return listed if len(listed) < len(keys) else ()


def deletion_key(made_from: str | None, has_record: bool) -> str:
    """Returns the key of what a deletion relies on: the graft, and its undo record if it has one.

    A listing counts only while these are still in place. `made_from` is None if there was no graft.
    """
    return key_of([made_from, has_record])


def left_key(name: str, size: int) -> str:
    """Returns the key of a file that clean-up left. It leaves out the file's time, which a copy of the run may lose."""
    return key_of([name, size])

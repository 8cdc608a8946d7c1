"""The list of what may be deleted: a mark for each file, by name, size and time, made when the deletion is earned.

An empty mark needs no room on a full disk. A file that differs from its mark in any of the three is another file.
"""

import os
import stat
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from regraft.core.keys import key_of
from regraft.run.markers import Markers

ListKind = Literal["deleting", "pruning"]
Listing = dict[str, str]  # Each file's key, by its name in the checkpoint's folder.


def listing_of(folder: Path, names: Iterable[str]) -> Listing:
    """Leaves out what is missing, and what is reached through a symlink."""
    listing, real_folder = {}, folder.resolve()
    for name in names:
        with suppress(FileNotFoundError, NotADirectoryError):
            status = os.lstat(path := real_folder / name)
            if stat.S_ISREG(status.st_mode) and path.resolve() == path:
                listing[name] = key_of([name, status.st_size, status.st_mtime_ns])
    return listing


def write_down(markers: Markers, kind: ListKind, name: str, listing: Mapping[str, str]) -> None:
    markers.forget(name, kind)
    markers.mark_all(name, kind, listing.values())


def unfinished_deletion(keys: Collection[str], folder: Path, names: Iterable[str]) -> tuple[str, ...]:
    """Those of `names` that are listed. Nothing while all that is listed is there: that is decided afresh."""
    if not keys:
        return ()
    listed = tuple(name for name, key in listing_of(folder, names).items() if key in keys)
    return listed if len(listed) < len(keys) else ()


def earned_key(made_from: str | None, has_record: bool) -> str:
    """A list holds only while what earned it is in place. `made_from` is None if there was no graft."""
    return key_of([made_from, has_record])


def left_key(name: str, size: int) -> str:
    """Without the time, which a copy may lose."""
    return key_of([name, size])

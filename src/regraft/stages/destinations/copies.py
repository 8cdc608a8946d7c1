"""Writes and reads the copy of one folder in the backup.

A copy has the files under `files/`, and regraft-copy.json, which lists them and is written last.
"""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from regraft.checkpoints.weights.blocks import FileRecord, record_of_file
from regraft.core.errors import DamagedOutputError, InputError, TransientError, explaining_os_errors
from regraft.core.formatting import few, size_text
from regraft.core.storage import free_bytes, leaves_folder, sync, sync_folders
from regraft.run.attempts import AttemptRecord
from regraft.run.resuming import files_key
from regraft.stages.destinations.json_files import JsonFile, read_json_file
from regraft.stages.destinations.store import Store, inside
from regraft.stages.destinations.transfer import fetch, put_small, send

COPY = "regraft-copy.json"


def _relative(name: str) -> str:
    if leaves_folder(name):
        raise ValueError("leaves its folder")
    return name


RelativeName = Annotated[str, AfterValidator(_relative)]


class Copy(JsonFile):
    """The content of regraft-copy.json, which lists the files of one folder's copy in the backup."""

    name: RelativeName
    files: dict[RelativeName, FileRecord]
    times: dict[str, int]  # In nanoseconds. A graft's fingerprint of its checkpoint includes them.
    step: int = 0
    save: str = ""  # The fingerprint of the checkpoint that it is a part of.
    pointers: dict[RelativeName, str] = {}  # Small files in the trainer's folder that resuming needs, with their text.
    launches: dict[RelativeName, str] = {}  # The batches in use. A resumed run is exact only with the same batch.
    attempts: list[AttemptRecord] = []
    notes: dict[RelativeName, str] = {}  # Small files under ROOT, such as scores, with their text.
    published: tuple[str, str] | None = None  # The destination and the folder that hold a graft's other files.

    @property
    def written_ns(self) -> int:
        return min(self.times.values(), default=0)

    @property
    def size(self) -> int:
        return sum(record.size for record in self.files.values())


def read_copy(store: Store, folder: str) -> Copy:
    if (copy := read_json_file(store, f"{folder}/{COPY}", Copy)) is None:
        raise InputError(
            f"{store.url}/{folder}/{COPY}: is missing or damaged. Restore it from the store's own versions, "
            "or download the folder `files` beside it by hand."
        )
    return copy


def send_copy(
    store: Store, folder: str, source: Path, names: Collection[str], expected: Mapping[str, FileRecord], **about: object
) -> Copy:
    """Copies the named files of `source` to `folder` in the backup, and then writes their regraft-copy.json.

    Files that are there already are skipped. Raises if a local file's hash is not the `expected` one.
    """
    with explaining_os_errors(source):
        key = files_key(source, names)
        files = {name: record_of_file(source / name) for name in sorted(names)}
        times = {name: (source / name).stat().st_mtime_ns for name in files}
    if damaged := [name for name in files if expected.get(name, files[name]) != files[name]]:
        raise DamagedOutputError(
            f"{source}: {few(damaged)} is no longer as it was written, so it is not backed up. "
            "Replace it with an undamaged copy, such as an earlier one in the backup."
        )
    send(store, f"{folder}/files", source, files)
    if files_key(source, names) != key:
        raise TransientError(f"{source}: changed while it was copied. Is something writing it?")
    if earlier := read_json_file(store, f"{folder}/{COPY}", Copy):  # The copy of an input gains files, and loses none.
        there = store.listing(f"{folder}/files")
        files, times = (
            {name: file for name, file in earlier.files.items() if name in there} | files,
            earlier.times | times,
        )
    copy = Copy.model_validate({"files": files, "times": times, **about})
    put_small(store, {f"{folder}/{COPY}": copy.to_bytes()})
    return copy


def remove_copy(store: Store, folder: str) -> None:
    """Removes one copied folder from the backup.

    Its regraft-copy.json is removed first, so that a half-removed copy never looks complete.
    """
    names = sorted(store.listing(folder), key=lambda name: name != COPY)
    store.change({}, [f"{folder}/{name}" for name in names])


def fetch_copy(store: Store, folder: str, draft: Path) -> Copy:
    copy = read_copy(store, folder)
    fetch_files(store, f"{folder}/files", copy.files, copy.times, draft)
    return copy


def fetch_files(
    store: Store, folder: str, files: Mapping[str, FileRecord], times: Mapping[str, int], draft: Path
) -> None:
    """Fetches files from a destination into the temporary folder `draft`, and checks their hashes.

    Files that an interrupted restore has already fetched are not fetched again.
    """
    missing = {name: file for name, file in files.items() if not _holds(draft / name, file)}
    if (needed := sum(file.size for file in missing.values())) > (free := free_bytes(draft)):
        place = inside(store.url, folder)
        raise InputError(
            f"{draft.parent}: {place} needs {size_text(needed)}, and {size_text(free)} is free. Make room."
        )
    for name, record in missing.items():
        fetch(store, inside(folder, name), record, draft / name)
        if not _holds(draft / name, record):
            raise TransientError(
                f"{store.url}/{inside(folder, name)}: is missing, or does not match its hash. "
                "Restore it from the store's own versions, or name a new destination to start afresh."
            )
    for name in files:
        if time := times.get(name):
            os.utime(draft / name, ns=(time, time))
        sync(draft / name)
    sync_folders(draft)


def _holds(path: Path, record: FileRecord) -> bool:
    return path.is_file() and record_of_file(path) == record

"""ROOT/.regraft/records: one record for each model, and one for the run as a whole.

A record holds the facts that a model's own files cannot show, such as where it was uploaded. It has one entry for each
stage that has something to remember. Each stage defines its own entry, and only this module writes the files.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

from pydantic import BaseModel, ConfigDict, ValidationError

from regraft.core.errors import InputError
from regraft.core.storage import json_bytes, locked, parse_json, refuse_later_format, replace_file
from regraft.run import migrate
from regraft.run.marks import Marks

RECORDS_FOLDER = ".regraft/records"
FORMAT_VERSION = 1
RUN = "run"  # The name of the record that concerns no single model.


class Entry(BaseModel):
    """What one stage remembers in a record. Every field needs a default, which stands for "nothing is known"."""

    model_config = ConfigDict(defer_build=True)

    key_in_record: ClassVar[str]


SomeEntry = TypeVar("SomeEntry", bound=Entry)


class Record:
    """What the stages have stored about one model, or about the whole run, as it was when its file was read."""

    def __init__(self, path: Path | None = None, entries: Mapping[str, Any] | None = None) -> None:
        self.path, self.entries = path, entries or {}
        self._parsed: dict[type[Entry], Entry] = {}

    def get(self, kind: type[SomeEntry]) -> SomeEntry:
        if kind not in self._parsed:
            try:
                self._parsed[kind] = kind.model_validate(self.entries.get(kind.key_in_record, {}))
            except ValidationError:
                assert self.path
                _refuse_if_of_the_run(self.path)
                self._parsed[kind] = kind()
        return cast(SomeEntry, self._parsed[kind])


def record_of(root: Path, name: str, marks: Marks | None = None) -> Record:
    """Reads the record of the model `name`, or of the run.

    If there is no such file yet, the record is built from the marks that release 0.1 left.
    """
    path = _path(root, name)
    try:
        raw = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        entries = migrate.entries_from_marks(marks or Marks(root, name), name)
        # Another process may have written the record, and removed those marks, in the meantime.
        return record_of(root, name) if path.exists() else Record(path, entries)
    content: Mapping[str, Any] = {}
    with suppress(InputError):
        content = parse_json(raw, path)
    refuse_later_format(path, content.get("format_version"), FORMAT_VERSION)
    if not isinstance(content.get("entries"), dict):
        _refuse_if_of_the_run(path)
        return Record(path)
    return Record(path, content["entries"])


def entry_of(root: Path, name: str, kind: type[SomeEntry]) -> SomeEntry:
    return record_of(root, name).get(kind)


@contextmanager
def changing(root: Path, name: str, kind: type[SomeEntry]) -> Iterator[SomeEntry]:
    """Yields one entry of a model's or the run's record for the caller to change, and then stores any change.

    The record is locked meanwhile.
    """
    with _locking(root, name) as path:
        record = record_of(root, name)
        entry = record.get(kind).model_copy(deep=True)
        yield entry
        if entry != record.get(kind):
            entries = {**record.entries, kind.key_in_record: entry.model_dump(mode="json")}
            replace_file(path, json_bytes({"format_version": FORMAT_VERSION, "entries": entries}))
            Marks(root, name).forget(name, *migrate.MARKS_THAT_BECAME_ENTRIES)


def store_entry(root: Path, name: str, new: Entry) -> None:
    """Replaces one entry in a model's or the run's record. Touches no file if the record already has these values."""
    if entry_of(root, name, type(new)) != new:
        with changing(root, name, type(new)) as entry:
            for field, value in new:
                setattr(entry, field, value)


def recorded_names(marks: Marks) -> set[str]:
    """Returns every name that may have a record, including those of models that are no longer on the disk."""
    names = marks.names()
    with suppress(FileNotFoundError):
        files = os.listdir(marks.root / RECORDS_FOLDER)
        names |= {file.removesuffix(".json") for file in files if file.endswith(".json") and file[0] != "."}
    return names - {RUN}


def forget_model(root: Path, name: str) -> None:
    """Removes a model's record and marks, so that the next model of that name starts with none.

    The mark that says that its weights diverged stays, since the backup may still hold those weights.
    """
    with _locking(root, name) as path:
        Marks(root, name).forget_all_of(name, but=["diverged"])
        path.unlink(missing_ok=True)


def forget_run(root: Path) -> None:
    """Removes every record and every mark, for a run that starts afresh in this folder."""
    marks = Marks(root)
    for name in (*recorded_names(marks), RUN):
        marks.forget_all_of(name)
        _path(root, name).unlink(missing_ok=True)


def _refuse_if_of_the_run(path: Path) -> None:
    """Raises if the damaged record at `path` is the run's own, which says what clean-up must wait for.

    A damaged record of one model can safely count as empty, because that only makes work be done again.
    """
    if path.stem == RUN:
        raise InputError(
            f"{path}: is damaged, so regraft cannot tell which uploads clean-up must wait for. "
            "Delete it, and run `regraft merge` with the run's destinations."
        )


@contextmanager
def _locking(root: Path, name: str) -> Iterator[Path]:
    path = _path(root, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path.with_suffix(".lock"), path, wait=True):
        yield path


def _path(root: Path, name: str) -> Path:
    return root / RECORDS_FOLDER / f"{name}.json"

"""Which files and fields it read."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regraft.core.errors import InputError
from regraft.core.settings import COMPRESSIONS
from regraft.data.files import paths_matching
from regraft.data.records import Record, read_to_its_end, text_records
from regraft.data.settings import DataSettings, DataSource
from regraft.data.shapes import Chat, Fields
from regraft.data.streams import json_rows, kind_of
from regraft.data.tables import arrow_rows, hub_rows

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".txt", ".text", ".md", *COMPRESSIONS)


def files_of(source: DataSource) -> list[Path]:
    """Empty for a hub data set."""
    path = Path(source.path)
    if not path.is_absolute():
        return []
    if path.is_dir():
        visible = (each for each in path.rglob("*") if not any(p.startswith(".") for p in each.relative_to(path).parts))
        files = [each for each in visible if each.suffix.lower() in _SUFFIXES and each.stem.lower() != "readme"]
    else:
        files = [path] if path.exists() else list(paths_matching(path))
    if not (files := sorted(each for each in files if each.is_file())):
        raise InputError(f"{path}: no data file is there. Check the path; it is relative to the config file.")
    return files


def read_records(source: DataSource, settings: DataSettings) -> Iterator[Record]:
    fields = Fields(source.text_field or settings.text_field, settings.messages_field)
    if not (files := files_of(source)):
        yield from (_record(*each, fields) for each in hub_rows(source, streaming=False))
    for path in files:
        with read_to_its_end(path):
            if kind_of(path) in (".txt", ".text", ".md"):
                yield from text_records(path, path, None)
            else:
                rows = arrow_rows(path, fields) if kind_of(path) == ".parquet" else json_rows(path)
                yield from (_record(*each, fields) for each in rows)


def _record(place: str, row: Any, fields: Fields) -> Record:
    if isinstance(row, dict) and isinstance(turns := row.get(fields.messages), list) and turns:
        return Record(place, Chat(turns, []))
    if isinstance(row, dict) and isinstance(text := row.get(fields.text), str):
        return Record(place, text)
    return Record(place, None, "is not what this run began on. Put the data back, or start afresh with --restart")

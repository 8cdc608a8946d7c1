"""Reads a source's records from any kind of file. Preflight, the trainer and the evaluation all use it."""

import json
import lzma
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from regraft.core.errors import InputError
from regraft.core.formatting import few
from regraft.core.settings import DOCUMENT_SUFFIXES, TEXT_SUFFIXES
from regraft.data import tables
from regraft.data.documents import Documents
from regraft.data.files import Ledger, files_of, nothing_to_read
from regraft.data.settings import DataSettings, DataSource
from regraft.data.shapes import Chat, Fields, ShapeError, content_of
from regraft.data.streams import NOT_UNICODE, first_bad_character, json_rows, kind_of, text_pieces

_OTHER_ENCODING = f"{NOT_UNICODE}, or give the source its `encoding`, such as cp1252 for what Windows calls ANSI"


class Record(NamedTuple):
    """A text or a conversation, with the place that it comes from.

    If the record is bad, `content` is None and `problem` says why.
    """

    place: str
    content: str | Chat | None
    problem: str | None = None
    continues: bool = False  # True if the next record is more of the same document.
    title: str = ""  # The value of the record's `title` field, if it has one.


class _SkippedError(Exception):
    """A file gives no records. The message gives the cause and the fix."""


def read_records(
    source: DataSource,
    settings: DataSettings,
    cache: Path | None,
    ledger: Ledger,
    *,
    streaming: bool = False,
    sample_seed: int | None = None,
) -> Iterator[Record]:
    """Yields a source's records, and notes in `ledger` what became of each file. Raises if no file can be read.

    Converted documents are kept in `cache`. `streaming` and `sample_seed` apply only to a hub data set: see `hub_rows`.
    """
    fields = Fields(source.text_field or settings.text_field, settings.messages_field)
    if not (files := files_of(source, ledger)):
        rows = tables.hub_rows(source, streaming, sample_seed)
        yield from (_record(place, tables.without_nulls(row), fields) for place, row in rows)
        return
    with tempfile.TemporaryDirectory() as temporary:
        reader = _Reader(source, fields, Documents((cache or Path(temporary)) / "documents"), ledger)
        reader.documents.convert([path for path in files if kind_of(path) in DOCUMENT_SUFFIXES])
        for path in files:
            try:
                with read_to_its_end(path):
                    if (first := next(records := reader.records_in(path), None)) is None:
                        raise _SkippedError("holds no text")
                    ledger.read.append(str(path))
                    yield from chain([first], records)
            except _SkippedError as error:
                if str(path) == source.path:
                    raise InputError(f"{path}: {error}.") from None
                ledger.skipped[str(path)] = str(error)
    if not ledger.read:
        raise nothing_to_read(source.path, ledger)


@contextmanager
def read_to_its_end(path: Path) -> Iterator[None]:
    """Turns an error in reading or decompressing a file into an InputError that names the file."""
    try:
        yield
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path}: cannot be read to its end ({error}). Copy it again.") from None


class _Reader(NamedTuple):
    source: DataSource
    fields: Fields
    documents: Documents
    ledger: Ledger

    def records_in(self, path: Path) -> Iterator[Record]:
        if (kind := kind_of(path)) in DOCUMENT_SUFFIXES:
            return self._document(path)
        if kind in TEXT_SUFFIXES:
            return text_records(path, path, self.source.encoding)
        if kind in (".parquet", ".arrow"):
            rows = tables.arrow_rows(path, self.fields)
            return (_record(place, tables.without_nulls(row), self.fields) for place, row in rows)
        return self._csv(path) if kind in (".csv", ".tsv") else self._json(path)

    def _document(self, path: Path) -> Iterator[Record]:
        text, remark = self.documents.text_file(path), self.documents.remark(path)
        if not text.exists():
            raise _SkippedError(remark or "changed while it was read")
        if remark:
            self.ledger.notes.append(f"{path}: {remark}.")
        return text_records(text, path, "utf-8")

    def _json(self, path: Path) -> Iterator[Record]:
        """Yields the records of a JSON or JSONL file, and skips a file that was only found and holds something else.

        Among documents, a `.json` file is often some program's settings, and a `.gz` file can be anything.
        """
        may_be_other = kind_of(path) in (".json", "") and str(path) != self.source.path
        for number, (place, row) in enumerate(json_rows(path, self.source.encoding)):
            record = _record(place, row, self.fields)
            if may_be_other and not number and not (isinstance(row, dict) and self.fields.are_among(row)):
                raise _SkippedError(f"holds no records: its first {record.problem}")
            yield record

    def _csv(self, path: Path) -> Iterator[Record]:
        encoding, text_field = self.source.encoding, self.fields.text
        header = tables.csv_header(path, encoding, self.fields)
        if header.has_text_above:
            self.ledger.notes.append(f"{path}: the text above its header, in line {header.line + 1}, is left out.")
        if self.fields.are_among(header.columns):
            yield from (_record(place, row, self.fields) for place, row in tables.csv_rows(path, encoding, header))
            return
        if not header.columns:
            return
        lack = f"has no column `{text_field}`, only {few(header.columns, 6)}"
        if text_field != "text" and str(path) == self.source.path:
            raise _SkippedError(f"{lack}. Correct data.text_field")
        self.ledger.notes.append(
            f"{path}: {lack}, so the whole table is read as one document. To read one column, set data.text_field."
        )
        head = tables.markdown_row(header.columns) + tables.markdown_row(["---"] * len(header.columns))
        rows = ((place, tables.markdown_row(cells)) for place, cells in tables.csv_cells(path, encoding, header))
        for (place, line), (following, _) in pairwise(chain([(str(path), head)], rows, [("", "")])):
            yield _checked(place, line)._replace(continues=bool(following))


def text_records(file: Path, name: Path, encoding: str | None) -> Iterator[Record]:
    """Yields a text file as one document, in several records if it is long."""
    for line, piece, continues in text_pieces(file, encoding):
        if (bad := first_bad_character(piece)) is not None:
            yield Record(f"{name}, line {line + piece.count(chr(10), 0, bad)}", None, _OTHER_ENCODING)
        else:
            yield Record(str(name), piece, continues=continues)


def _record(place: str, row: Any, fields: Fields) -> Record:
    if isinstance(row, ValueError):
        return Record(place, None, str(row))
    try:
        record = _checked(place, content_of(row, fields))
    except ShapeError as error:
        return Record(place, None, str(error))
    title = row.get("title") if isinstance(row, dict) else None
    return record._replace(title=title) if isinstance(title, str) and first_bad_character(title) is None else record


def _checked(place: str, content: str | Chat) -> Record:
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)
    return Record(place, content) if first_bad_character(text) is None else Record(place, None, _OTHER_ENCODING)

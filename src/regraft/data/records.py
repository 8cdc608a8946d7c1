"""Reads a source's records from any kind of file. Preflight, the trainer and the evaluation all use it."""

import json
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from regraft.core.errors import InputError
from regraft.core.formatting import few
from regraft.core.settings import DOCUMENT_SUFFIXES, TEXT_SUFFIXES
from regraft.data import tables
from regraft.data.documents.blocks import Block, Document, UnreadableError, as_markdown, count_words, table_row
from regraft.data.documents.cache import Converted
from regraft.data.files import Ledger, Share, files_of, nothing_to_read
from regraft.data.settings import DataSettings, DataSource
from regraft.data.shapes import Chat, Fields, ShapeError, content_of
from regraft.data.streams import OTHER_ENCODING, first_bad_character, json_rows, kind_of, text_pieces

_TABLE_ROWS_AT_ONCE = 1000


class Record(NamedTuple):
    """A text or a conversation, with the place that it comes from.

    If the record is bad, `content` is None and `problem` says why.
    """

    place: str
    content: str | Chat | None
    problem: str | None = None
    continues: bool = False  # True if the next record is more of the same document.
    title: str = ""  # The value of the record's `title` field, if it has one.
    is_row: bool = False  # True for a row of a data set, and False for the text of a whole file.
    converted: Document | None = None  # The blocks that the text was made from, if the file is not plain text.


def read_records(
    source: DataSource,
    settings: DataSettings,
    ledger: Ledger,
    *,
    streaming: bool = False,
    sample_seed: int | None = None,
) -> Iterator[Record]:
    """Yields a source's records, and notes in `ledger` what became of each file. Raises if no file can be read.

    `streaming` and `sample_seed` apply only to a hub data set: see `hub_rows`.
    """
    fields = Fields(source.text_field or settings.text_field, settings.messages_field)
    if not (files := files_of(source, ledger)):
        rows = tables.hub_rows(source, streaming, sample_seed)
        yield from (_record(place, tables.without_nulls(row), fields) for place, row in rows)
        return
    converted = Converted([path for path in files if kind_of(path) in DOCUMENT_SUFFIXES], source.encoding)
    reader = _Reader(source, fields, converted, ledger)
    for path in files:
        try:
            with read_to_its_end(path):
                if (first := next(records := reader.records_in(path), None)) is None:
                    raise UnreadableError("holds no text")
                ledger.read.append(str(path))
                yield from chain([first], records)
        except UnreadableError as error:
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
    converted: Converted
    ledger: Ledger

    def records_in(self, path: Path) -> Iterator[Record]:
        if (kind := kind_of(path)) in DOCUMENT_SUFFIXES:
            return self._document(path)
        if kind in TEXT_SUFFIXES:
            return _text_records(path, self.source.encoding)
        if kind in (".parquet", ".arrow"):
            rows = tables.arrow_rows(path, self.fields)
            return (_record(place, tables.without_nulls(row), self.fields) for place, row in rows)
        return self._csv(path) if kind in (".csv", ".tsv") else self._json(path)

    def _document(self, path: Path) -> Iterator[Record]:
        document = self.converted.document(path)
        text = as_markdown(document.blocks)
        self.ledger.notes += [f"{path}: {note}." for note in document.notes]
        self.ledger.shares[str(path)] = Share(count_words(text), dict(document.furniture.most_common()))
        yield Record(str(path), text, converted=document)

    def _json(self, path: Path) -> Iterator[Record]:
        """Yields the records of a JSON or JSONL file, and skips a file that was only found and holds something else.

        Among documents, a `.json` file is often some program's settings, and a `.gz` file can be anything.
        """
        may_be_other = kind_of(path) in (".json", "") and str(path) != self.source.path
        for number, (place, row) in enumerate(json_rows(path, self.source.encoding)):
            record = _record(place, row, self.fields)
            if may_be_other and not number and not (isinstance(row, dict) and self.fields.are_among(row)):
                raise UnreadableError(f"holds no records: its first {record.problem}")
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
            raise UnreadableError(f"{lack}. Correct data.text_field")
        self.ledger.notes.append(
            f"{path}: {lack}, so the whole table is read as one document. To read one column, set data.text_field."
        )
        yield from _table_records(path, header.columns, tables.csv_cells(path, encoding, header))


def _table_records(path: Path, columns: list[str], rows: Iterator[tuple[str, list[str]]]) -> Iterator[Record]:
    """Yields a table as one document, in a record for each batch of rows."""
    columns = _without_empty_end(columns)
    header = f"{table_row(columns)}\n{table_row(['---'] * len(columns))}\n"
    batch, opening = list(islice(rows, _TABLE_ROWS_AT_ONCE)), header
    while opening or batch:
        following = list(islice(rows, _TABLE_ROWS_AT_ONCE))
        trimmed = [(place, _without_empty_end(cells)) for place, cells in batch]
        lines = [(place, table_row([*cells, *[""] * (len(columns) - len(cells))]) + "\n") for place, cells in trimmed]
        checked = (_checked(place, text) for place, text in [(str(path), opening), *lines])
        body = "".join(text for _, text in lines)
        whole = Record(str(path), opening + body, converted=Document(blocks=[Block("table", (header + body)[:-1])]))
        yield next((record for record in checked if record.problem), whole)._replace(continues=bool(following))
        batch, opening = following, ""


def _without_empty_end(cells: list[str]) -> list[str]:
    """Returns a row without the empty cells that a spreadsheet may save after it."""
    return cells[: max((number for number, cell in enumerate(cells, 1) if cell), default=0)]


def _text_records(path: Path, encoding: str | None) -> Iterator[Record]:
    """Yields a text file as one document, in several records if it is long."""
    for line, piece, continues in text_pieces(path, encoding):
        if (bad := first_bad_character(piece)) is not None:
            yield Record(f"{path}, line {line + piece.count(chr(10), 0, bad)}", None, OTHER_ENCODING)
        else:
            yield Record(str(path), piece, continues=continues)


def _record(place: str, row: Any, fields: Fields) -> Record:
    if isinstance(row, ValueError):
        return Record(place, None, str(row))
    try:
        record = _checked(place, content_of(row, fields))._replace(is_row=True)
    except ShapeError as error:
        return Record(place, None, str(error))
    title = row.get("title") if isinstance(row, dict) else None
    return record._replace(title=title) if isinstance(title, str) and first_bad_character(title) is None else record


def _checked(place: str, content: str | Chat) -> Record:
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)
    return Record(place, content) if first_bad_character(text) is None else Record(place, None, OTHER_ENCODING)

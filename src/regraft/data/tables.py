"""Reads the rows of CSV, Parquet and Arrow files, and of data sets on the hub."""

import csv
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from regraft.core.errors import InputError
from regraft.data.settings import DataSource
from regraft.data.shapes import Fields
from regraft.data.streams import MAX_RECORD_CHARACTERS, kind_of, open_text

_SEPARATORS = ",;\t|"
# For a file with one column. A spreadsheet that separates by semicolons leaves the commas in it unquoted.
_NO_SEPARATOR = "\x1f"
_DECLARED_SEPARATOR = re.compile(
    r'(?i)"?sep=(.)'
)  # Excel reads such a first line, and some programs write it for Excel.
_HEADER_WITHIN = 12  # The header is looked for in this many lines, because a title and notes may come first.
_ROWS_AT_ONCE = 256
_SAMPLED_SHARDS = 4  # A hub data set can have thousands of files, and take days to read.

Rows = Iterator[tuple[str, Any]]  # Each row with its place. A row that does not parse is a ValueError.


class Header(NamedTuple):
    """Where a CSV file's header is, and what it says."""

    line: int  # Counted from 0.
    separator: str
    columns: list[str]
    has_text_above: bool = False


def csv_header(path: Path, encoding: str | None, fields: Fields) -> Header:
    """Returns the first line that names the columns of a text or a conversation, or else the table's first line."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    with open_text(path, encoding) as file:
        lines = list(islice(iter(lambda: file.readline(MAX_RECORD_CHARACTERS), ""), _HEADER_WITHIN))
    marks = "\t" if kind_of(path) == ".tsv" and "\t" in "".join(lines) else _SEPARATORS
    if lines and (declared := _DECLARED_SEPARATOR.match(lines[0])):
        marks, lines[0] = declared[1], ""
    spellings = {name.lower(): name for name in fields.columns}
    split = [{mark: _cells(line, mark) for mark in marks} for line in lines]
    for number, ways in enumerate(split):
        separator = max(ways, key=lambda mark: len(ways[mark]))
        columns = [spellings.get(cell.lower(), cell) for cell in ways[separator]]
        above = [sum(map(bool, earlier[separator])) for earlier in split[:number]]
        # A line that does not stand apart from those above is a row of a table, in which `text` is only a value.
        stands_apart = not above or not above[-1] or max(above) < len(columns)
        if fields.are_among(columns) and stands_apart:
            return Header(number, separator if len(columns) > 1 else _NO_SEPARATOR, columns, any(above))
    return _header_of_table(split, marks)


def _header_of_table(split: list[dict[str, list[str]]], marks: str) -> Header:
    """Returns the first line that is about as full as the lines after it. A title or a note above that is emptier.

    `split` has the cells of the file's first lines, for each of the separators `marks`.
    """

    def regularity(mark: str) -> tuple[int, bool]:
        # A decimal comma splits the rows evenly too, but the other separators hardly occur in text.
        widths = Counter(len(ways[mark]) for ways in split if len(ways[mark]) > 1)
        return max(widths.values(), default=0), mark != ","

    separator = max(marks, key=regularity)
    filled = [sum(map(bool, ways[separator])) for ways in split]
    if not any(filled):
        return Header(0, separator, [])
    for number, count in enumerate(filled):
        is_set_apart = filled[number + 1 : number + 2] == [0] and count < max(filled)
        # A header may leave the cell over the rows' names empty.
        if count >= max(0.6 * max(filled), min(max(filled), 2)) and not is_set_apart:
            break
        if count == max(filled) - 1 and count and not split[number][separator][0] and not is_set_apart:
            break
    return Header(number, separator, split[number][separator], any(filled[:number]))


def csv_cells(path: Path, encoding: str | None, header: Header) -> Iterator[tuple[str, list[str]]]:
    """Yields the place and the cells of each row below the header, except empty rows."""
    with open_text(path, encoding) as file:
        lines = islice(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), header.line + 1, None)
        reader, line = (
            csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True),
            header.line + 2,
        )
        try:
            for row in reader:
                if any(cells := [cell.strip().strip("\x1a") for cell in row]):
                    yield f"{path}, line {line}", cells
                line = header.line + 2 + reader.line_num
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: is not CSV ({error}). "
                "If a cell holds a quotation mark, put the cell in quotes and write the mark twice."
            ) from None


def csv_rows(path: Path, encoding: str | None, header: Header) -> Rows:
    width = max(number for number, name in enumerate(header.columns, 1) if name)
    for place, cells in csv_cells(path, encoding, header):
        if any(cells[len(header.columns) :]):
            yield place, ValueError(f"has {len(cells)} cells for {width} columns. Quote a cell that holds a separator")
        else:
            yield place, dict.fromkeys(header.columns, "") | dict(zip(header.columns, cells, strict=False))


def arrow_rows(path: Path, fields: Fields) -> Rows:
    import pyarrow.ipc
    import pyarrow.parquet

    def rows_in(batches: Iterable[Any], names: Sequence[str] | None) -> Rows:
        slices = (batch.slice(at, _ROWS_AT_ONCE) for batch in batches for at in range(0, len(batch), _ROWS_AT_ONCE))
        rows = (row for batch in slices for row in (batch.select(names) if names else batch).to_pylist())
        return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))

    def needed(names: Sequence[str]) -> list[str] | None:
        return [name for name in names if name in fields.columns] if fields.are_among(names) else None

    if kind_of(path) == ".parquet":
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from rows_in(file.iter_batches(_ROWS_AT_ONCE, columns=needed(file.schema_arrow.names)), None)
    else:
        with pyarrow.OSFile(str(path)) as raw, pyarrow.ipc.open_stream(raw) as stream:
            yield from rows_in(stream, needed(stream.schema.names))


def hub_rows(source: DataSource, streaming: bool, sample_seed: int | None = None) -> Rows:
    """Yields the rows of a data set on the hub.

    With `sample_seed`, only a few of a streamed data set's files are read, and the seed picks them.
    """
    import datasets

    repository, _, revision = source.path.partition("@")
    try:
        rows = datasets.load_dataset(
            repository, source.name, split=source.split, revision=revision or None, streaming=streaming
        )
        if sample_seed is not None and (count := rows.num_shards) > _SAMPLED_SHARDS:
            chosen = random.Random(sample_seed).sample(range(count), _SAMPLED_SHARDS)
            rows = chain.from_iterable([rows.shard(count, index) for index in sorted(chosen)])
        for number, row in enumerate(rows, 1):
            yield f"{source.path}, row {number}", row
    except Exception as error:  # The datasets library raises many kinds of error.
        raise InputError(
            f"{source.path}: no such file, and the hub cannot serve it as a data set ({error}). "
            "Check the name, the split, the network and HF_TOKEN."
        ) from None


def without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Removes the null values from the objects inside a row.

    Arrow gives each object in a column the keys of all the others. A tool call would thus get the arguments of every
    other call.
    """

    def stripped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: stripped(item) for key, item in value.items() if item is not None}
        return list(map(stripped, value)) if isinstance(value, list) else value

    return {name: stripped(value) for name, value in row.items()}


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]

"""Reads a file of questions, which the user or a generator has written."""

import ast
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from regraft.core.errors import InputError
from regraft.data import tables
from regraft.data.documents.blocks import Block, UnreadableError, table_cells
from regraft.data.documents.cache import Converted
from regraft.data.passages import Passage
from regraft.data.records import read_to_its_end
from regraft.data.shapes import Fields
from regraft.data.streams import NOT_UNICODE, first_bad_character, json_rows, kind_of

NOT_COVERED = "not covered"  # The answer that marks a question which the documents do not cover.
_COLUMN = re.compile(r"(question(?=s?$)|answer)s?[ _.-]?\d*")
_NAME_THE_COLUMNS = "Put a row above the questions that names the columns `question` and `answer`"

log = logging.getLogger(__name__)


class Question(NamedTuple):
    """A question with its right answers, and perhaps the passage that it was written from."""

    text: str
    answers: list[str]
    passage: Passage | None = None
    written_by: str = ""  # The name of the model that wrote the question. Empty if the user did.

    @property
    def is_covered(self) -> bool:
        return [answer.casefold().rstrip(".") for answer in self.answers] != [NOT_COVERED]


def read_questions(path: Path) -> list[Question]:
    """Returns the questions in a JSONL file, a CSV file or a workbook. Raises at the first bad one."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Correct evaluate.questions.")
    if (kind := kind_of(path)) in (".xls", ".xlsm", ".xlsb", ".numbers"):
        raise InputError(f"{path}: is a kind of workbook that regraft does not read. Save it as .xlsx.")
    read = {".csv": _csv_rows, ".tsv": _csv_rows, ".xlsx": _workbook_rows, ".ods": _workbook_rows}.get(kind, json_rows)
    with read_to_its_end(path):
        questions = [_question(place, row) for place, row in read(path)]
    if not questions:
        raise InputError(f"{path}: holds no question. Is it the right file?")
    return questions


def _question(place: str, row: Any) -> Question:
    if isinstance(row, ValueError):
        raise InputError(f"{place}: {row}.")
    fields = row if isinstance(row, dict) else {}
    answer = fields.get("answer", fields.get("answers"))
    parts = [fields.get("question"), *(answer if isinstance(answer, list) and answer else [answer])]
    texts = list(map(_text, parts))
    if not all(texts):
        raise InputError(f'{place}: needs a question and its answer. Write {{"question": "…", "answer": "…"}}.')
    if first_bad_character("".join(texts)) is not None:
        raise InputError(f"{place}: {NOT_UNICODE}.")
    source, title, passage, author = (_text(fields.get(key)) for key in ("source", "title", "passage", "written_by"))
    return Question(texts[0], texts[1:], Passage(source or place, title, passage) if passage else None, author)


def _text(part: Any) -> str:
    return str(part).replace("\xa0", " ").strip() if isinstance(part, str | int | float) else ""


def _csv_rows(path: Path) -> tables.Rows:
    header = tables.csv_header(path, None, Fields("question", "questions"))
    if not (columns := _as_header(header.columns)):
        raise InputError(f"{path}: has no header. {_NAME_THE_COLUMNS}.")
    return _table_rows(columns, tables.csv_cells(path, None, header))


def _workbook_rows(path: Path) -> tables.Rows:
    """Yields the rows below the header of each sheet. A sheet with no header, such as one of notes, is left out."""
    try:
        blocks = Converted([path], None).document(path).blocks
    except UnreadableError as error:
        raise InputError(f"{path}: {error}.") from None
    without_header = []
    for name, rows in (sheets := _sheets(blocks)).items():
        remaining = iter(rows)
        if columns := next(filter(None, map(_as_header, remaining)), None):
            yield from _table_rows(columns, _placed(f"{path}, sheet {name}", columns, remaining))
        else:
            without_header.append(name)
    if len(without_header) == len(sheets):
        raise InputError(f"{path}: has no header. {_NAME_THE_COLUMNS}, side by side.")
    for name in without_header:
        log.warning("%s: the sheet %s has no columns `question` and `answer`, so it is not read", path, name)


def _sheets(blocks: Iterable[Block]) -> dict[str, list[list[str]]]:
    """Returns the rows of each sheet, by its name. The converter makes a paragraph of a row that stands alone."""
    sheets: dict[str, list[list[str]]] = {}
    name = ""
    for block in blocks:
        if block.kind == "heading":
            name = block.text
        else:
            rows = table_cells(block.text) if block.kind == "table" else [block.text.split(" | ")]
            sheets.setdefault(name, []).extend(rows)
    return sheets


def _placed(sheet: str, columns: list[str], rows: Iterable[list[str]]) -> Iterator[tuple[str, list[str]]]:
    """Yields each row of a sheet with its place.

    The converter drops the columns that are empty between two empty rows. A narrower row can therefore be read only if
    the question and its answer come first.
    """
    for cells in rows:
        place = f"{sheet}, at {max(cells, key=len)!r}"
        if 1 < len(cells) < len(columns) and columns[:2] != ["question", "answer"]:
            raise InputError(f"{place}: does not line up with the header. Delete the empty rows above it.")
        yield place, cells


def _as_header(cells: list[str]) -> list[str] | None:
    """Returns the names of a table's columns, or None if the row names no question and answer.

    Columns such as `Answer 2` are all called `answer`.
    """
    names = [cell.lower().strip(" \xa0:") for cell in cells]
    names = [known[1] if (known := _COLUMN.fullmatch(name)) else name for name in names]
    return names if {"question", "answer"} <= {*names} else None


def _table_rows(columns: list[str], rows: Iterable[tuple[str, list[str]]]) -> tables.Rows:
    """Yields a table's rows in the form that JSONL has them."""
    named = max(number for number, name in enumerate(columns, 1) if name)
    for place, cells in rows:
        if _as_header(cells) == columns:  # Tables that were joined repeat their header.
            continue
        row = dict(zip(columns, cells, strict=False))
        answers = [cell for name, cell in zip(columns, cells, strict=False) if name == "answer" and cell]
        if any(cells[named:]):
            yield place, ValueError("has a cell under no column's name. Name its column, or quote a cell with a comma")
        elif not (row.get("question") and answers):
            yield place, ValueError("needs a question and its answer. Fill in both cells, or delete the row")
        elif first_bad_character("".join(cells)) is not None:
            yield place, ValueError(f'{NOT_UNICODE}, which Excel calls "CSV UTF-8"')
        else:
            yield place, row | {"answer": [answer for cell in answers for answer in _listed(cell)]}


def _listed(cell: str) -> list[str]:
    """Returns the answers in a cell. pandas writes a list of answers as ['a', 'b']."""
    if re.fullmatch(r"\[['\"].*['\"]\]", cell):
        with suppress(ValueError, SyntaxError):
            return list(map(str, ast.literal_eval(cell)))
    return [cell]

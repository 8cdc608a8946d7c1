"""Splits a passage into statements: its sentences and table rows, each worded so that it can be read alone."""

import re
from collections.abc import Iterator

from regraft.data.documents.blocks import table_cells
from regraft.data.wording import sentences

_TABLE = re.compile(r"(^\|.*\|\n\|(?: --- \|)+(?:\n\|.*\|$)+)", re.MULTILINE)
_BLOCK_END = re.compile(r"\n\s*\n|\n(?= *(?:-|\d+\.) )")
_CODE = r"(?:`[^`\n]+`|--?\w[\w-]*(?:[= ][A-Z<\[]\S*(?=[,\n]))?|/[\w./-]+)"
# The name of an option, a setting or a file, where a block opens with it and then describes it.
_DESCRIBED = re.compile(rf" *(?:- |\d+\. )?({_CODE}(?:,? {_CODE})*)(?::\s|\n)")


def statements(text: str) -> list[str]:
    """Returns a passage's sentences and table rows.

    Each sentence about an option starts with the option's name, and each cell of a row with its column's name.
    """
    found: list[str] = []
    for place, part in enumerate(_TABLE.split(text)):
        if place % 2:
            found += _rows(part)
        else:
            found += (sentence for block in _BLOCK_END.split(part) for sentence in _named_sentences(block))
    return found


def _rows(table: str) -> Iterator[str]:
    header, *rows = table_cells(table)
    for row in rows:
        cells = ((column, cell) for column, cell in zip(header, row, strict=False) if cell)
        yield "; ".join(f"{column}: {cell}" if column else cell for column, cell in cells)


def _named_sentences(block: str) -> list[str]:
    if described := _DESCRIBED.match(block.lstrip("\n")):
        return [f"{described[1]}: {sentence}" for sentence in sentences(described.string[described.end() :])]
    return sentences(block)

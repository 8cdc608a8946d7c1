"""Reads a man page that was saved as text, as by `man ls > ls.txt`. Its paragraphs are first joined into lines."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from regraft.data.documents.blocks import Document
from regraft.data.documents.manual_pages import HEADER, indentation, lines_of, read_laid_out

_OVERSTRUCK = re.compile(".\x08")  # Some systems save bold and underlined letters as two letters around a backspace.
_SOFT_HYPHEN = "\xad"
_TOP = 1000  # The header and the first heading lie within this many characters.
_COLUMNS = re.compile(r"[\u2500-\u257f]")


class _Line(NamedTuple):
    text: str
    starts_in_code: bool = False
    ends_in_code: bool = False


def is_printed_page(text: str) -> bool:
    """True if a text opens as a man page does: with its name at both ends of a line, and then a heading."""
    top = list(filter(None, _lines(text[:_TOP])))
    return len(top) > 1 and bool(HEADER.fullmatch(top[0])) and top[1].isupper()


def read_printed_page(text: str) -> Document:
    from regraft.data.documents.hyphens import Joiner

    # Most systems print a word's own hyphen as `-`. Then each U+2010 is one that groff has added, to break a word.
    if not re.search("\u2010.", text):
        text = text.replace("\u2010", _SOFT_HYPHEN)
    lines = _lines(text)
    joiner, joined = Joiner(map(_Line, lines)), []
    for first, *rest in _paragraphs(lines):
        if not rest:
            joined.append(first)
            continue
        # What stands to the left of the later lines is an option's name or a bullet, and keeps its spaces.
        margin = indentation(rest[0])
        words = [_Line(" ".join(line[margin:].split())) for line in (first, *rest)]
        joined.append(first[:margin] + joiner.joined(words).replace(f"{_SOFT_HYPHEN} ", ""))
    # A page that was cut short has no footer, and then its last line is text.
    has_footer = joined[-1].endswith(")") and "  " in joined[-1].strip()
    return read_laid_out(joined if has_footer else [*joined, ""])


def _lines(text: str) -> list[str]:
    return lines_of(_OVERSTRUCK.sub("", text).expandtabs().lstrip("\n"))


def _paragraphs(lines: list[str]) -> Iterator[list[str]]:
    """Groups the lines that groff has broken one paragraph into. The header is as wide as the page."""
    group = lines[:1]
    for line in lines[1:]:
        if _goes_on(group, line, len(lines[0])):
            group.append(line)
        else:
            yield group
            group = [line]
    yield group


def _goes_on(paragraph: list[str], line: str, width: int) -> bool:
    """True if `line` starts where the paragraph's text does, with a word that did not fit on the line before."""
    before, margin = paragraph[-1], indentation(line)
    if not (margin and before.startswith(" ")) or _COLUMNS.search(before + line):
        return False
    hangs = len(paragraph) == 1 and re.fullmatch(r" \S", before[margin - 1 : margin + 1])
    return bool(hangs or margin == indentation(before)) and len(f"{before} {line.split()[0]}") > width

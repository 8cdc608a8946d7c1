"""Takes the footnotes off the foot of a PDF's pages, and gives each to the line that has its mark."""

import re
from collections.abc import Sequence
from itertools import pairwise

from regraft.data.documents.blocks import footnote, raised
from regraft.data.documents.hyphens import Joiner
from regraft.data.documents.pdf.pages import Line, Page

_SMALLER = 0.93
_MARK = re.compile(raised(r"(\w{1,3}|[*†‡])") + r"|([*†‡]|\d{1,3})[.)]? ")


def move_footnotes(pages: Sequence[Page], body_size: float, joiner: Joiner) -> None:
    notes: list[tuple[Page, str, list[Line]]] = []
    for page in pages:
        _join_lone_marks(page, body_size)
        text = [line for line in page.lines if line.size > _SMALLER * body_size or line.place]
        if not text:
            continue
        foot, marks = max(line.top for line in text), " ".join(line.text for line in page.lines)
        below = [line for line in page.lines if line.top > foot or (line not in text and _starts_note(line, marks))]
        starts = [place for place, line in enumerate(below) if _starts_note(line, marks)]
        # A long footnote goes on at the foot of the next page, in the same font.
        last = notes[-1][2][-1] if notes else None
        goes_on = last and below and last.page == page.number - 1 and abs(below[0].size - last.size) < 0.2
        taken = below if goes_on else below[starts[0] :] if starts else []
        for line in taken:
            if mark := _starts_note(line, marks):
                line.cells = [line.text[mark.end() :].strip()]
                notes.append((page, mark[1] or mark[2], []))
            notes[-1][2].append(line)
        page.lines = [line for line in page.lines if line not in taken]
    for page, name, lines in notes:
        _take_mark(page, raised(name)).footnotes += footnote(joiner.joined(lines))


def _join_lone_marks(page: Page, body_size: float) -> None:
    """Gives a footnote's mark that has wrapped onto a line of its own back to the line before."""
    for before, line in pairwise(page.lines[:]):
        is_mark = line.size < 0.8 * body_size and re.fullmatch(r"\d{1,3}", line.text) and not line.place
        if is_mark and before.size > _SMALLER * body_size and 0 < line.top - before.top < 1.5 * before.size:
            before.cells[-1] += raised(line.text)
            page.lines.remove(line)


def _starts_note(line: Line, page_text: str) -> re.Match[str] | None:
    """Returns the mark that a line starts with, if that is a superscript or the page has it as one."""
    mark = _MARK.match(line.text)
    return mark if mark and (mark[1] or raised(mark[2]) in page_text) else None


def _take_mark(page: Page, mark: str) -> Line:
    """Removes a footnote's mark from the text, and returns the line that had it, or else the page's last line.

    An exponent may look the same. It follows a short number or a unit, so such a place is taken last.
    """
    exponent = re.compile(rf"(?<![\w,.])(\d{{1,3}}|[^\W\d]{{1,2}}){re.escape(mark)}")
    found = [(line, number) for line in page.lines for number, cell in enumerate(line.cells) if mark in cell]
    for line, number in sorted(found, key=lambda place: bool(exponent.search(place[0].cells[place[1]]))):
        if line.text != mark:
            line.cells[number] = line.cells[number].replace(mark, "", 1)
            return line
    return page.lines[-1]

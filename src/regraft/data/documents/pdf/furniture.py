"""Takes the running heads, the page numbers, the tables of contents and the index off a PDF's pages."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise

from regraft.data.documents.blocks import CONTENTS, HEADS, Document
from regraft.data.documents.pdf.pages import Line, Page

_MARGIN = 0.18  # Running heads lie within this share of the page's height from its top or bottom.
_MOST_ROWS = 3  # A running head has at most this many rows.
_NUMBER = r"(?:\d{1,4}|(?=[ivxl])l?x{0,3}(?:ix|iv|v?i{0,3}))"
_PAGE_NUMBER = re.compile(rf"(?i)[-–—\[( ]*(?:(?:page|p\.|seite) )?{_NUMBER}(?: ?(?:/|of|von|de) ?\d+)?[-–—\]) ]*")
_CONTINUED = re.compile(r"(?i)\(?continue[sd] (on|from) (the )?(next|previous) page\)?")
_LEADERS = re.compile(rf"(?i)(?:[.·…_] ?){{3}} ?({_NUMBER})$")
_INDEX_ENTRY = re.compile(r"\S, \d{1,4}(?:[,–-] ?\d{1,4})*,?$")
_LISTS_TITLE = re.compile(
    r"(?i)(table of )?contents|list of \w+|([\w.]+ ){0,5}index|inhalt\w*|sommaire|table des matières|índice"
)


def remove_furniture(pages: Sequence[Page], body_size: float, document: Document) -> None:
    def remove(kind: str, lines: set[Line]) -> None:
        document.drop(kind, " ".join(line.text for line in lines))
        for page in pages:
            page.lines = [line for line in page.lines if line not in lines]

    for is_top in (True, False):
        for _ in range(_MOST_ROWS):
            remove(HEADS, _running_heads(pages, body_size, is_top=is_top))
    remove(HEADS, {line for page in pages for line in page.lines if _CONTINUED.fullmatch(line.text)})
    listed, follows_a_list = set[Line](), False
    for page in pages:
        listed |= _contents(page, len(pages), follows_a_list=follows_a_list)
        follows_a_list = not listed.isdisjoint(page.lines[-2:])
    remove(CONTENTS, listed)


def _running_heads(pages: Sequence[Page], body_size: float, *, is_top: bool) -> set[Line]:
    """Returns the lines of the pages' outermost rows, at those heights where most such rows repeat or count pages."""
    by_height: dict[int, list[list[Line]]] = defaultdict(list)
    found: set[Line] = set()
    for page in pages:
        inset = {line: line.top if is_top else page.height - line.bottom for line in page.lines}
        if not inset or (outermost := min(inset.values())) > _MARGIN * page.height:
            continue
        row = [line for line in page.lines if inset[line] < outermost + line.size / 2]
        # A heading that opens each page is larger than a running head, and a table's header is part of the table.
        if any(line.size > 1.25 * body_size or line.place for line in row):
            continue
        is_apart = all(inset[line] > outermost + 1.6 * row[0].size for line in inset if line not in row)
        if is_apart and _PAGE_NUMBER.fullmatch(_text_of(row)):
            found.update(row)
        height = next((near for near in by_height if abs(near - outermost) <= 2), round(outermost))
        by_height[height].append(row)
    for rows in by_height.values():
        counts = Counter(key for row in rows for key in _keys(row))
        repeated = [row for row in rows if row[0] in found or any(counts[key] > 1 for key in _keys(row))]
        if len(repeated) >= max(0.6 * len(rows), 2, 0.2 * len(pages)):
            found.update(line for row in (rows if len(rows) > 4 else repeated) for line in row)
    return found


def _text_of(row: Sequence[Line]) -> str:
    return "\t".join(cell for line in row for cell in line.cells)


def _keys(row: Sequence[Line]) -> set[Hashable]:
    """Returns what a row would share with the same running head on another page.

    That is its text, or its text around a number that grows with the page, or such a number at one of its ends.
    """
    text, page = _text_of(row), row[0].page
    keys: set[Hashable] = {text}
    for number in re.finditer(r"(?<!\d)\d{1,4}(?!\d)", text):
        # A sentence that differs only by a number is no running head.
        if not text.endswith(".") or text[: number.start()].lower().endswith("page "):
            keys.add((text[: number.start()], int(number[0]) - page, text[number.end() :]))
    cells = text.split("\t")
    for cell in (cells[0], cells[-1]) if len(cells) > 1 else ():
        if _PAGE_NUMBER.fullmatch(cell) and (digits := re.search(r"\d+", cell)):
            keys.add(int(digits[0]) - page)
    return keys


def _contents(page: Page, page_count: int, *, follows_a_list: bool) -> set[Line]:
    """Returns the lines of a page that belong to a table of contents or an index."""
    lines = page.lines
    is_announced = follows_a_list or any(_LISTS_TITLE.fullmatch(line.text) for line in lines)
    if is_announced and sum(bool(_INDEX_ENTRY.search(line.text)) for line in lines) >= max(0.4 * len(lines), 3):
        return {*lines}
    numbers = {}  # The page number that a line ends with, by the line's place.
    for place, line in enumerate(lines):
        if leaders := _LEADERS.search(line.text):
            numbers[place] = leaders[1]
        elif is_announced and len(line.cells) > 1 and re.fullmatch(_NUMBER, line.cells[-1]):
            numbers[place] = line.cells[-1]
    runs: list[list[int]] = []
    for place in numbers:
        if not runs or place - runs[-1][-1] > 3:  # A long entry takes up to three lines.
            runs.append([])
        runs[-1].append(place)
    found: set[Line] = set()
    for run in runs:
        counted = [int(numbers[place]) for place in run if numbers[place].isdigit()]
        before = range(max(run[0] - 3, 0), run[0])
        start = next((place for place in before if _LISTS_TITLE.fullmatch(lines[place].text)), run[0])
        has_title = start < run[0] or (follows_a_list and run[0] <= 2)
        # A price list has leaders too, but its numbers are not pages in order.
        descents = sum(later < earlier for earlier, later in pairwise(counted))
        are_pages = descents <= len(counted) // 10 and (len(run) >= 10 or max(counted, default=0) <= page_count)
        has_title |= is_announced and len(run) >= 5
        if has_title or (are_pages and len(run) >= 3):
            found.update(lines[start : run[-1] + 1])
    return found

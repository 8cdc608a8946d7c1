"""Gathers a PDF's lines into paragraphs, list items, code and tables, across columns and pages."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from regraft.data.documents.blocks import Document, Kind, raised, table
from regraft.data.documents.hyphens import Joiner
from regraft.data.documents.pdf.headings import Heading
from regraft.data.documents.pdf.pages import Line, Page
from regraft.data.documents.pdf.tables import aligned_rows, ruled_rows

_BULLET = re.compile(r"[•◦▪■●○‣∙·] ?|[*∗–-] ")
_NUMBER = re.compile(r"\(?(\d{1,2}|[a-z]|[ivx]{1,4})[.)] ")
_CAPTION = re.compile(r"(Table|Figure|Fig\.|Listing) [\dA-Z][\d.-]*[:.] ")
_ENDED = re.compile(rf"[.!?:。！？][\"'”’)\]]*({raised('.*')})?$")
_LEADERS = re.compile(r" ?(?:\. ?){6,}")  # Each of these dots would count as a sentence.
_LOOSE = 1.22  # Lines that are this many times as far apart as usual are in different paragraphs.
_LONGEST_TERM = 100


@dataclass
class _Draft:
    """A block that may still get more lines."""

    kind: Kind
    lines: list[Line]
    heading: Heading | None = None
    rows: list[list[str]] | None = None


def add_blocks(document: Document, pages: Sequence[Page], headings: dict[Line, list[Heading]], joiner: Joiner) -> None:
    drafts = _with_captions_first(_Gatherer(pages, headings, joiner).drafts)
    outer: list[float] = []  # The left edges of the terms and items that the next block may be inside.
    for draft, following in zip_longest(drafts, drafts[1:]):
        first, notes = draft.lines[0], "".join(line.footnotes for line in draft.lines)
        outer = [] if draft.heading else [left for left in outer if left + 2 < first.left < left + 12 * first.size]
        kind, text, depth = draft.kind, joiner.joined(draft.lines), len(outer)
        if draft.heading:
            text, notes = (text, notes) if draft.heading.lines else (draft.heading.text, "")
            depth = draft.heading.level
        elif draft.rows:
            text = table(draft.rows)
        elif kind == "item":
            text = _BULLET.sub("- ", text, 1) if _BULLET.match(text) else text
        elif following and _is_term(draft, following):
            kind = "term"
        elif kind == "code":
            text = _code(draft.lines)
        text = text if kind == "code" else _LEADERS.sub(" … ", text)
        document.add(kind, text + notes, depth, first.page)
        if kind in ("term", "item"):
            outer.append(first.left)


def _with_captions_first(drafts: list[_Draft]) -> list[_Draft]:
    """Puts each table's caption before the table, if the document has most of its captions below."""
    captions = [place for place, draft in enumerate(drafts) if re.match(r"Table [\w.-]+[:.] ", draft.lines[0].text)]
    below = [place for place in captions if place and drafts[place - 1].rows]
    above = [place for place in captions if any(draft.rows for draft in drafts[place + 1 : place + 2])]
    for place in below if len(below) > len(above) else ():
        drafts[place - 1], drafts[place] = drafts[place], drafts[place - 1]
    return drafts


def _is_term(draft: _Draft, following: _Draft) -> bool:
    """True if a block is one short line, and the next block is indented text that describes it."""
    line, below = draft.lines[-1], following.lines[0]
    is_name = len(draft.lines) == 1 and len(line.text) < _LONGEST_TERM and not _ENDED.search(line.text)
    is_indented = line.size < below.left - line.left < 8 * line.size and following.lines[-1].left > line.left + 2
    return is_name and is_indented and following.kind == "paragraph"


def _code(lines: Sequence[Line]) -> str:
    """Returns lines of code with their indents, and with an empty line wherever the page shows a gap."""
    longest = max(lines, key=lambda line: len(line.code or ""))
    width = (longest.right - longest.left) / len(longest.code or " ") or 1
    margins = {line.page: line.left for line in sorted(lines, key=lambda line: -line.left)}
    text = []
    for before, line in pairwise([lines[0], *lines]):
        if line.page == before.page and line.top - before.top > 1.9 * line.size:
            text.append("")
        text.append(" " * min(round((line.left - margins[line.page]) / width), 100) + (line.code or line.text))
    return "\n".join(text)


class _Gatherer:
    """Goes through a PDF's lines in reading order, and collects them into `drafts`."""

    def __init__(self, pages: Sequence[Page], headings: dict[Line, list[Heading]], joiner: Joiner) -> None:
        self.drafts: list[_Draft] = []
        self._pages, self._joiner = pages, joiner
        pairs = (pair for page in pages for pair in pairwise(page.lines) if not _ENDED.search(pair[0].text))
        steps = Counter(round((line.top - before.top) / line.size, 1) for before, line in pairs if not line.code)
        # The usual distance between the lines of a paragraph, in font sizes.
        self._step = next((step for step, count in steps.most_common() if 0.9 <= step <= 2.6 and count > 1), 1.4)
        done = {line for found in headings.values() for heading in found for line in heading.lines}
        for page in pages:
            for place, line in enumerate(page.lines):
                self.drafts += [_Draft("heading", [*one.lines] or [line], one) for one in headings.get(line, ())]
                if line not in done:
                    done.update(self._take(line, [later for later in page.lines[place:] if later not in done]))

    def _take(self, line: Line, ahead: list[Line]) -> list[Line]:
        """Puts a line into a block. If the line starts a table, takes the table's other lines too, and returns all."""
        rows, taken = ruled_rows(ahead, self._joiner) if line.place else aligned_rows(ahead)
        last = self.drafts[-1] if self.drafts else None
        if rows and last and last.rows and last.lines[-1].page < line.page and len(last.rows[0]) == len(rows[0]):
            last.rows += rows[rows[0] == last.rows[0] :]
            last.lines += taken
        elif rows:
            self.drafts.append(_Draft("table", taken, rows=rows))
        elif draft := self._open_draft_for(line):
            draft.lines.append(line)
        else:
            is_item = _BULLET.match(line.text) or _NUMBER.match(line.text)
            is_code = line.code and not line.text.startswith("•")
            self.drafts.append(_Draft("code" if is_code else "item" if is_item else "paragraph", [line]))
        return taken

    def _open_draft_for(self, line: Line) -> _Draft | None:
        """Returns the block that a line continues, or None if the line starts a new one."""
        for distance, draft in enumerate(reversed(self.drafts[-5:])):
            if draft.kind == "code" and not distance:
                is_near = line.page > draft.lines[-1].page or line.top - draft.lines[-1].top < 4 * line.size
                return draft if line.code and is_near and not line.text.startswith("•") else None
            is_text = draft.kind in ("paragraph", "item")
            if is_text and (not distance or line.page > draft.lines[-1].page) and self._continues(draft, line):
                return draft
            # A table or a figure may stand between the two halves of a paragraph.
            if not draft.rows and not _CAPTION.match(draft.lines[0].text):
                break
        return None

    def _continues(self, draft: _Draft, line: Line) -> bool:
        last, first, is_item = draft.lines[-1], draft.lines[0], draft.kind == "item"
        has_ended, is_full = bool(_ENDED.search(last.text)), self._is_full(last, line)
        if abs(last.size - line.size) > 0.12 * last.size and not (last.ends_in_code or line.code):
            return False
        # In the middle of a sentence, what looks like a list's marker may be a dash or a number of that sentence.
        is_marker = has_ended or not is_full or line.left < last.left - 2 or (is_item and line.left < first.left + 2)
        if line.text.startswith("•") or (is_marker and (_BULLET.match(line.text) or _NUMBER.match(line.text))):
            return False
        goes_on = not has_ended and (is_full or line.text[0].islower())
        step = (line.top - last.top) / last.size
        if line.page != last.page or not -0.5 < step < _LOOSE * self._step:
            is_jump = line.page != last.page or step < 0  # The text goes on in the next column, or on the next page.
            is_caption = _CAPTION.match(line.text) or _CAPTION.match(first.text)
            is_other = is_caption or line.code or line.is_bold > last.is_bold
            return not is_other and not has_ended and (line.text[0].islower() or is_jump) and (is_full or goes_on)
        if step < 0.5:  # PDFium has broken one line in two.
            return True
        if len(draft.lines) == 1 and not is_item and not is_full and line.left > last.left + line.size:
            return False  # A term, and its description.
        is_indented = not is_item and line.left > last.left + 0.7 * line.size and len(draft.lines) > 1
        is_outdented = is_item and line.left < first.left + 2 < last.left
        return not (has_ended and (is_indented or is_outdented)) and (is_full or (goes_on and not line.code))

    def _is_full(self, line: Line, following: Line) -> bool:
        """True if the first word of the next line would not have fitted at the end of this one."""
        column = [other for other in self._pages[line.page - 1].lines if abs(other.left - line.left) < 4 * line.size]
        near = sorted(other.right for other in column if abs(other.top - line.top) < 8 * line.size and not other.code)
        right = max([line.right, *(near[:-1] if len(near) > 3 else near)])  # One line may run over the margin.
        word = (len(following.text.partition(" ")[0]) + 3) * 0.62 * line.size
        return line.right - line.left > 10 * line.size and line.right + word > right - 0.08 * (right - line.left)

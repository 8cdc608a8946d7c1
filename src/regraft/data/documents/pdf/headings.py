"""Finds a PDF's title, and which of its lines are headings: by its outline, and else by their fonts."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from regraft.data.documents.pdf.pages import Line, Page

_LARGER = 1.12  # A font that is this many times the size of the text's font is a heading's.
_MOST_LINES = 3
_LONGEST = 120
_BELOW_THE_OUTLINE = 20  # The level from which on headings are counted that an outline leaves out.
_NUMBERING = re.compile(r"(?:chapter|appendix|part|section|annex)?(?:[a-z]|[ivxl]+)?\d*")
_NUMBERED = re.compile(r"(?:\d+|[A-Z])((?:\.\d+)+)\.? +\S|\d+\.? +[A-Z]")
_CHAPTER = re.compile(r"(?i)(chapter|appendix|part)( \w+)?")
_LABEL = re.compile(r"(?i)note|tip|warning|caution|important|example|see also|(table|figure|fig\.) \d.*")
_NO_TITLE = re.compile(r"(?i)untitled.*|\(?anonymous\)?|document\d*|microsoft \w+ - .*|.*\.[a-z]{2,5}|\W*")


class Heading(NamedTuple):
    """A heading, and the lines that show it. An outline may name a heading that no line shows."""

    level: int
    text: str
    lines: Sequence[Line]


def title_of(pdf: Any, pages: Sequence[Page], body_size: float) -> str:
    """Returns the title in the file's properties, or else the largest text of its first page, or an empty string."""
    if not _NO_TITLE.fullmatch(title := pdf.get_metadata_value("Title").strip()):
        return str(title)
    lines = [line for line in pages[0].lines if len(_letters(line.text)) > 3]
    size = max((line.size for line in lines), default=0)
    largest = [line for line in lines if line.size > 0.97 * size]
    is_cover = len(pages) > 2 and sum(line.size < _LARGER * body_size for line in lines) < 10
    is_unique = is_cover or not any(line.size > 0.97 * size for page in pages[1:] for line in page.lines)
    is_one_piece = 0 < len(largest) <= _MOST_LINES and largest[-1].top - largest[0].top < 1.6 * size * len(largest)
    return " ".join(line.text for line in largest) if size > _LARGER * body_size and is_unique and is_one_piece else ""


def headings_in(pdf: Any, pages: Sequence[Page], body_size: float) -> dict[Line, list[Heading]]:
    """Returns the headings, by the line at which they stand."""
    found: dict[Line, list[Heading]] = {}
    outlined = list(_from_outline(pdf, pages))
    if sum(bool(heading.lines) for _, heading in outlined) < len(outlined) / 2:  # The outline is not of this text.
        outlined = []
    for line, heading in outlined:
        found.setdefault(line, []).append(heading)
        lines = pages[line.page - 1].lines
        # The lines over a chapter's title, such as `CHAPTER` and `NINE`, would end the chapter before it.
        if heading.lines and line in lines[1:3] and _CHAPTER.fullmatch(lines[0].text) and lines[0] not in found:
            del lines[: lines.index(line)]
    taken = {line for _, heading in outlined for line in heading.lines}
    styled = [run for page in pages for run in _styled_runs(page, body_size, taken, has_outline=bool(outlined))]
    ranks = [(-round(run[0].size), _depth(run[0].text)) for run in styled]
    levels = {rank: place for place, rank in enumerate(sorted({*ranks}), _BELOW_THE_OUTLINE if outlined else 1)}
    for run, rank in zip(styled, ranks, strict=True):
        found.setdefault(run[0], []).append(Heading(levels[rank], " ".join(line.text for line in run), run))
    return found


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text).casefold()))


def _depth(text: str) -> int:
    """Returns how many dots a heading's number has, as 2 for `3.1.4 Limits`."""
    return (number[1] or "").count(".") if (number := _NUMBERED.match(text)) else 0


def _from_outline(pdf: Any, pages: Sequence[Page]) -> Iterator[tuple[Line, Heading]]:
    taken: set[Line] = set()
    for entry in pdf.get_toc():
        target, title = entry.get_dest(), " ".join(entry.get_title().split())
        if target is None or (index := target.get_index()) is None or not 0 <= index < len(pages):
            continue
        page, (_, view) = pages[index], target.get_view()
        # A target is a point with a zoom, or a height alone, or the whole page.
        top = page.height - view[1 if len(view) == 3 else 0] if len(view) in (1, 3) else 0
        # A target at the foot of a page may be meant for a heading that has moved to the next page.
        following = [line for later in pages[index + 1 : index + 2] for line in later.lines[:_MOST_LINES]]
        runs = [*_runs_that_say(title, page.lines)] or [*_runs_that_say(title, following)]
        if runs := [run for run in runs if run[0] not in taken]:
            at_target = (run for run in runs if -run[0].size < run[0].top - top < 3 * run[0].size)
            run = next(at_target, None) or max(runs, key=lambda run: (round(run[0].size), run[0].is_bold))
            taken.update(run)
            yield run[0], Heading(entry.level + 1, " ".join(line.text for line in run), run)
        elif line := next((line for line in page.lines if line.bottom > top), None):
            yield line, Heading(entry.level + 1, title, ())


def _runs_that_say(title: str, lines: Sequence[Line]) -> Iterator[Sequence[Line]]:
    """Yields each run of lines that says the title, with or without a number before it."""
    wanted, said = _letters(title), [_letters(line.text) for line in lines]
    for start in range(len(lines) if wanted else 0):
        for end in range(start + 1, start + _MOST_LINES + 1):
            text = "".join(said[start:end])
            has_number = text.endswith(wanted) and _NUMBERING.fullmatch(text[: -len(wanted)])
            lacks_number = text and wanted.endswith(text) and _NUMBERING.fullmatch(wanted[: -len(text)])
            if said[start] and (has_number or lacks_number):
                yield lines[start:end]
                break


def _styled_runs(page: Page, body_size: float, taken: set[Line], *, has_outline: bool) -> Iterator[list[Line]]:
    """Yields each short run of lines whose font is larger than the text's, or that is bold and stands alone."""
    runs: list[list[Line]] = []
    for line in page.lines:
        last = runs[-1][-1] if runs else None
        is_alike = last and abs(last.size - line.size) < 0.5 and last.is_bold == line.is_bold
        if last and is_alike and 0 < line.top - last.top < 1.6 * line.size and not _depth(line.text):
            runs[-1].append(line)
        else:
            runs.append([line])
    for run in runs:
        first, text = run[0], " ".join(line.text for line in run)
        if {*run} & taken or first.place or len(run) > _MOST_LINES or len(text) > _LONGEST or _LABEL.fullmatch(text):
            continue
        is_plain = len(first.cells) <= 1 + bool(_NUMBERED.match(text)) and len(re.findall(r"[^\W\d]", text)) > 1
        is_bold = first.is_bold and first.size > 0.95 * body_size and not first.code and text[-1] not in ".,;:"
        is_bold = is_bold and not text[0].islower() and text[0].isalnum()
        # Beside an outline, a bold line with no number is the name of something that the next lines describe.
        if is_plain and (first.size > _LARGER * body_size or (is_bold and (_depth(text) or not has_outline))):
            yield run

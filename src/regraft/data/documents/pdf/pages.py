"""Reads a PDF's pages as lines of text, with their places and fonts. pdftext finds the lines, in reading order."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pypdfium2
from pdftext.pdf.pages import get_pages
from pdftext.postprocessing import postprocess_text

from regraft.data.documents.blocks import raised
from regraft.data.documents.pdf.grids import Grid, Stroke, grids_in, strokes_on

# The invisible fonts in which Tesseract and ocrmypdf lay text over a scan. They claim a fixed pitch for all of it.
_OF_RECOGNISED_TEXT = re.compile("GlyphLessFont|Occulta")
_MONOSPACED = re.compile(r"(?i)mono(?!type)|courier|consol|menlo|code(?<!unicode)|typewriter|nimbusmon|(cm|sf|tx)s?tt")
_BOLD = re.compile(r"(?i)bold|black|heavy|demi|-medi$|cmbx|sfbx")
_FIXED_PITCH = 1  # A bit of a font's flags.
_LINE_END_HYPHEN = "\x02"  # PDFium's stand-in for a hyphen at the end of a line.
_NOT_A_LETTER = re.compile("[\x00\x01\x03-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
_SYMBOL_BULLETS = re.compile("^ *[\uf0b7\uf0a7\uf0a8\uf0d8\uf0fc\uf076\uf06e\x7f\x88]")
_GAP = 1.5  # A space of more than this many font sizes parts two cells.


@dataclass(eq=False)
class Line:
    """A line of text. Its place is in points from the top left corner of the page."""

    page: int
    cells: list[str]  # The line's stretches of text that wide gaps set apart.
    starts: list[float]  # Where each of the cells starts.
    right: float
    top: float
    bottom: float
    size: float
    is_bold: bool = False
    code: str | None = None  # The text with all its spaces, if the whole line is in a monospaced font.
    starts_in_code: bool = False
    ends_in_code: bool = False
    place: tuple[Grid, int, int] | None = None  # The ruled table that the line is in, with its row and column.
    footnotes: str = ""  # The footnotes whose marks were in this line, each marked by `footnote`.

    @property
    def text(self) -> str:
        return " ".join(self.cells)

    @property
    def left(self) -> float:
        return self.starts[0]


@dataclass
class Page:
    """A page's lines in reading order, and whether any of its text could not be read."""

    number: int
    height: float
    lines: list[Line] = field(default_factory=list)
    is_picture: bool = False  # True if the page shows a picture or drawing, perhaps of text, and has hardly any text.
    is_garbled: bool = False  # True if lines were left out, because their font does not say which letters it draws.


def read_pages(pdf: Any) -> Iterator[Page]:
    is_form = pdf.get_formtype() != pypdfium2.raw.FORMTYPE_NONE
    if is_form:
        pdf.init_forms()
    for index in range(len(pdf)):
        # Flattening writes the values of a form's fields onto the page, after its other text.
        has_fields = is_form and _has_fields(pdf[index])
        (found,) = get_pages(pdf, range(index, index + 1), flatten_pdf=has_fields)
        source, page = pdf[index], Page(index + 1, found["width" if found["rotation"] % 180 else "height"])
        letters, strokes = source.get_textpage(), [] if found["rotation"] else list(strokes_on(source))
        grids, short = grids_in(strokes), [ends for ends in strokes if 2 < abs(ends[0][0] - ends[1][0]) < 8]
        for characters in _characters_by_line(found):
            if _is_garbled(characters, letters):
                page.is_garbled = True
            else:
                page.lines += _lines_of(_with_underscores(characters, short), page.number, grids)
        if has_fields:
            page.lines = _by_place(page.lines)
        page.is_picture = _is_picture(source, page)
        source.close()
        yield page


def _characters_by_line(found: dict[str, Any]) -> list[list[Any]]:
    """Returns the characters of each of pdftext's lines. A line that PDFium broke at a superscript is joined again."""
    lines: list[list[Any]] = []
    last = None
    for line in (line for block in found["blocks"] for line in block["lines"]):
        characters = [character for span in line["spans"] for character in span["chars"]]
        if not (inked := [character["bbox"] for character in characters if not character["char"].isspace()]):
            continue
        first = inked[0]
        is_level = last and last.y_start < first.y_end - 1 and first.y_start < last.y_end - 1
        if last and is_level and -1 < first.x_start - last.x_end < max(first.height, last.height) / 2:
            is_tight = first.x_start - last.x_end < first.height / 8
            lines[-1] = [kept for kept in lines[-1] if not (is_tight and kept["char"] in "\r\n")] + characters
        else:
            lines.append(characters)
        last = inked[-1]
    return lines


def _with_underscores(characters: list[Any], short_strokes: list[Stroke]) -> list[Any]:
    """Turns each space that has a short rule at its foot into an underscore, because TeX draws them that way."""
    for before, space, after in zip(characters, characters[1:], characters[2:], strict=False) if short_strokes else ():
        left, right, foot = before["bbox"].x_end, after["bbox"].x_start, before["bbox"].y_end
        is_below = (
            left - 0.5 < min(x, end) and max(x, end) < right + 0.5 and -1 < foot - y < 0.4 * before["bbox"].height
            for (x, y), (end, _) in short_strokes
        )
        if space["char"] == " " and right - left < before["bbox"].height and any(is_below):
            space["char"], space["bbox"], space["font"] = "_", before["bbox"], before["font"]
    return characters


def _has_fields(source: Any) -> bool:
    raw, kinds = pypdfium2.raw, set()
    for number in range(raw.FPDFPage_GetAnnotCount(source)):
        kinds.add(raw.FPDFAnnot_GetSubtype(annotation := raw.FPDFPage_GetAnnot(source, number)))
        raw.FPDFPage_CloseAnnot(annotation)
    source.close()
    return raw.FPDF_ANNOT_WIDGET in kinds


def _is_garbled(characters: list[Any], letters: Any) -> bool:
    """True if a line's characters are numbers of glyphs, and not letters."""
    if len(text := "".join(character["char"] for character in characters).strip()) < 4:
        return False
    if len(_NOT_A_LETTER.findall(text)) > len(text) / 3:
        return True
    sample = characters[:: max(len(characters) // 8, 1)]
    unmapped = sum(pypdfium2.raw.FPDFText_HasUnicodeMapError(letters, one["char_idx"]) > 0 for one in sample)
    # TeX's bitmap fonts have no map either, but they number their glyphs as ASCII does.
    return unmapped > len(sample) / 2 and (not re.search(r"\w\w \w\w|^[A-Za-z\d.]+$", text) or "\x03" in text)


def _is_picture(source: Any, page: Page) -> bool:
    if sum(len(line.text) for line in page.lines) > 80 or page.is_garbled:
        return False
    width, height = source.get_size()
    for drawn in source.get_objects(filter=[pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]):
        left, bottom, right, top = drawn.get_bounds()
        if not page.lines or (right - left) * (top - bottom) > width * height / 2:
            return True
    # Text that was turned into outlines is drawn as paths.
    return not page.lines and any(source.get_objects(filter=[pypdfium2.raw.FPDF_PAGEOBJ_PATH]))


def _by_place(lines: list[Line]) -> list[Line]:
    """Sorts lines from the top down, and joins those that stand side by side, as a form's labels and values do."""
    rows: list[list[Line]] = []
    for line in sorted(lines, key=lambda line: line.top + line.bottom):
        if rows and (line.top + line.bottom) / 2 < rows[-1][0].bottom + line.size / 4 and not line.place:
            rows[-1].append(line)
        else:
            rows.append([line])
    for row in rows:
        cells = sorted(cell for line in row for cell in zip(line.starts, line.cells, strict=True))
        row[0].cells, row[0].starts = [" ".join(text for _, text in cells)], [cells[0][0]]
        row[0].right, row[0].code = max(line.right for line in row), None
    return [row[0] for row in rows]


def _lines_of(characters: list[Any], page: int, grids: list[Grid]) -> Iterator[Line]:
    """Yields the line that the characters make, or its part in each cell of a ruled table that it crosses."""
    parts: dict[tuple[Grid, int, int] | None, list[Any]] = {}
    place, starts_word, right, font = None, True, 0.0, None
    for character in characters:
        is_space = character["char"].isspace()
        # A word that runs over its cell's border stays in that cell, until the text jumps back or changes its font.
        starts_word = starts_word or character["bbox"].x_start < right - 2 or character["font"] is not font
        if grids and starts_word and not is_space:
            place = next(filter(None, (grid.cell_at(*character["bbox"].center) for grid in grids)), None)
        parts.setdefault(place, []).append(character)
        starts_word, right, font = is_space, character["bbox"].x_end, character["font"]
    for place, part in parts.items():
        if line := _line(part, page):
            line.place = place
            yield line


def _size(character: Any) -> float:
    """Returns a character's size. Some programs write every font in size 1, and scale the page."""
    size, height = character["font"]["size"], character["bbox"].height
    return round(float(size if 0.6 * size < height < 1.8 * size or character["rotation"] else height / 1.15), 1)


def _is_monospaced(font: dict[str, Any]) -> bool:
    name = font["name"] or ""
    return bool(font["flags"] & _FIXED_PITCH or _MONOSPACED.search(name)) and not _OF_RECOGNISED_TEXT.search(name)


def _line(characters: list[Any], page: int) -> Line | None:
    if not (inked := [character for character in characters if not character["char"].isspace()]):
        return None
    sizes = list(map(_size, inked))
    size = max((size for size, count in Counter(sizes).items() if count >= len(inked) / 4), default=max(sizes))
    _, top, _, bottom = inked[sizes.index(size)]["bbox"].bbox
    cells, starts, right, space = [""], [inked[0]["bbox"].x_start], inked[0]["bbox"].x_start, ""
    for character in characters:
        letter, (left, _, end, foot) = character["char"].replace(_LINE_END_HYPHEN, "-"), character["bbox"].bbox
        if letter.isspace():
            space = " "
            continue
        if left - right > _GAP * size:
            cells, starts = [*cells, ""], [*starts, left]
        if foot < bottom - 0.2 * size and _size(character) < 0.9 * size:
            # PDFium takes the jump to a superscript for a space.
            letter, space = raised(letter), "" if left - right < 0.15 * size else space
        cells[-1] += space + letter
        right, space = end, ""
    cells[0] = _SYMBOL_BULLETS.sub("•", cells[0])
    fonts = list({id(character["font"]): character["font"] for character in inked}.values())
    is_bold = all(_BOLD.search(font["name"] or "") for font in fonts)
    line = Line(page, list(map(_cleaned, cells)), starts, right, top, bottom, size or 1.0, is_bold)
    line.starts_in_code, line.ends_in_code = (_is_monospaced(inked[end]["font"]) for end in (0, -1))
    monospaced = {id(font) for font in fonts if _is_monospaced(font)}
    if sum(id(character["font"]) in monospaced for character in inked) >= 0.93 * len(inked):
        line.code = _cleaned(_spaced(inked))
    return line if line.text.strip() else None


def _cleaned(text: str) -> str:
    """Returns text without ligatures and control characters, but with the marks of `raised`."""
    parts = re.split(f"([{raised('')}])", text.replace(raised("")[::-1], ""))
    return "".join(part if number % 2 else postprocess_text(part) for number, part in enumerate(parts)).strip()


def _spaced(inked: list[Any]) -> str:
    """Returns a monospaced line with as many spaces as fit into each of its gaps."""
    widths = sorted(character["bbox"].width for character in inked)
    width, text, right = widths[len(widths) // 2] or 1, "", inked[0]["bbox"].x_start
    for character in inked:
        text += " " * min(round((character["bbox"].x_start - right) / width), 200) + character["char"]
        right = character["bbox"].x_end
    return text.replace(_LINE_END_HYPHEN, "-")

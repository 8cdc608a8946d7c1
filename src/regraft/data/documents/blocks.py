"""The blocks that every document is read into, and the text that they make for training."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Literal, NamedTuple

Kind = Literal["heading", "paragraph", "item", "term", "table", "code", "footnote"]

# The kinds of furniture: text that a document shows, but that says nothing about its subject.
CONTENTS, HEADS, NAVIGATION = "tables of contents and indexes", "running heads and page numbers", "navigation"

# Unicode reserves these four for a program's own use. They enclose raised text and footnotes until `Document.add`.
_RAISED = re.compile("\ufdd0([^\ufdd0\ufdd1]*)\ufdd1")
_FOOTNOTE = re.compile(" ?\ufdd2([^\ufdd2\ufdd3]*)\ufdd3")
_UNPRINTABLE = re.compile("\x1b\\[[0-9;]*[mK]|[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u200b\ufeff\ufdd0-\ufdd3\ud800-\udfff]")
# A raised number after any of these is a reference to a note, and not an exponent: punctuation, a word, a long number.
_BEFORE_A_REFERENCE = re.compile(r"([.,;:!?”\"%]|[^\W\d]{4}|\d{4}|\d,\d{3})$")


class Block(NamedTuple):
    """One piece of a document's structure.

    An `item` is the first paragraph of a list's item, with its bullet or number. A `term` is a name that the blocks
    after it describe, such as an option. A `table` has one line for each row, and starts with its header.
    """

    kind: Kind
    text: str
    # For a heading, 1 is the highest level. For other blocks, this is how many items and terms the block is inside.
    level: int = 0
    page: int | None = None


class UnreadableError(Exception):
    """A file gives no text. The message gives the cause and the fix, and is shown after the file's name."""


@dataclass
class Document:
    """What a file holds: its blocks, the title that it declares, and an account of what was left out."""

    title: str = ""
    blocks: list[Block] = field(default_factory=list)
    furniture: Counter[str] = field(default_factory=Counter)  # How many words of each kind of furniture were dropped.
    notes: list[str] = field(default_factory=list)  # Warnings about parts that could not be read.

    def add(self, kind: Kind, text: str, level: int = 0, page: int | None = None) -> None:
        """Adds a block unless it is empty, and after it the footnotes that `footnote` has put into its text."""
        text = _RAISED.sub(_in_line, text.replace("\ufdd1\ufdd0", ""))
        footnotes, text = _FOOTNOTE.findall(text), without_controls(_FOOTNOTE.sub("", text))
        if kind == "code":
            text = "\n".join(line.rstrip() for line in text.split("\n")).strip("\n")
        else:
            lines = filter(None, (" ".join(line.split()) for line in text.split("\n")))
            text = (" " if kind == "heading" else "\n").join(lines)
        if text:
            self.blocks.append(Block(kind, text, level, page))
        for note in filter(str.strip, footnotes):
            self.add("footnote", f"Footnote: {note}", 0 if kind == "heading" else level, page)

    def drop(self, furniture: str, text: str) -> None:
        """Counts the words of a piece of furniture that is left out."""
        self.furniture += {furniture: count_words(text)}


def without_controls(text: str) -> str:
    """Returns a text without control characters, soft hyphens and a terminal's colour codes."""
    return _UNPRINTABLE.sub("", text)


def count_words(text: str) -> int:
    return sum(1 for _ in re.finditer(r"\w+", text))


def raised(text: str) -> str:
    """Marks text as a superscript, for `Document.add`."""
    return f"\ufdd0{text}\ufdd1"


def footnote(text: str) -> str:
    """Marks text as a footnote of the block that it is put into, for `Document.add`."""
    return f"\ufdd2{' '.join(_FOOTNOTE.sub('', text).split())}\ufdd3"


def _in_line(superscript: re.Match[str]) -> str:
    """Returns a superscript as plain text that cannot change the number before it: `10^6`, `1,200 [2]` or `3rd`."""
    text, before = superscript[1].strip(), superscript.string[max(superscript.start() - 5, 0) : superscript.start()]
    space = " " if superscript[1][-1:].isspace() else ""
    if text in ("st", "nd", "rd", "th", "er", "TM") or text[:1] == "[" or not any(map(str.isalnum, text)):
        return superscript[1]
    if not before[-1:].strip() or _BEFORE_A_REFERENCE.search(before):
        return f" [{text}]{space}"
    return f"^{text}{space}" if re.fullmatch(r"[-+−]?[\w.]+", text) else f"^({text}){space}"


def table_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(" ".join(cell.replace("|", "\\|").split()) for cell in cells) + " |"


def table(rows: Sequence[Sequence[str]], header_rows: int = 1) -> str:
    """Returns a table's text, with the first `header_rows` joined into one. Empty rows and columns are left out."""
    if header_rows > 1:
        columns = zip_longest(*rows[:header_rows], fillvalue="")
        rows = [[" ".join(dict.fromkeys(column)) for column in columns], *rows[header_rows:]]
    rows = [row for row in rows if any(map(str.strip, row))]
    used = sorted({column for row in rows for column, cell in enumerate(row) if cell.strip()})
    lines = [table_row(row[column] if column < len(row) else "" for column in used) for row in rows]
    return "\n".join([lines[0], table_row(["---"] * len(used)), *lines[1:]]) if lines else ""


def table_cells(text: str) -> list[list[str]]:
    """Returns the rows of a text that `table` has made, with the header first."""
    header, _, *rows = text.split("\n")
    return [
        [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in (header, *rows)
    ]


def fence_for(code: str) -> str:
    """Returns a Markdown code fence that is longer than any inside `code`."""
    return "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))


def gap_between(before: Block, after: Block) -> str:
    """Returns the line breaks between two blocks: one in a list or after a term, and else an empty line."""
    is_close = before.kind == after.kind == "item" or (before.kind == "term" and after.kind != "heading")
    return "\n" if is_close else "\n\n"


def indent_of(block: Block) -> str:
    """Returns the spaces that show how deep in a list an item is."""
    return "  " * block.level if block.kind == "item" else ""


def as_markdown(blocks: Iterable[Block]) -> str:
    """Returns the text that the blocks are trained as. Nothing is escaped, because the text is never rendered."""
    parts, before = [], None
    for block in blocks:
        text = indent_of(block) + block.text
        if block.kind == "heading":
            text = f"{'#' * min(block.level, 6)} {text}"
        elif block.kind == "code":
            text = f"{fence_for(text)}\n{text}\n{fence_for(text)}"
        parts.append(gap_between(before, block) + text if before else text)
        before = block
    return "".join(parts)

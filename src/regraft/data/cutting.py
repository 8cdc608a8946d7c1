"""Cuts the blocks of one section into passages, at the places where a cut does the least harm."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from regraft.data.documents.blocks import Block, fence_for, gap_between, indent_of
from regraft.data.wording import sentences

_LONGEST_LEAD = 200
_LONGEST_LABEL = 80
# The start of a paragraph or item that names what the rest of it describes, such as `--retries N:`.
_NAME = re.compile(r"(?:- |\d+\. )?(?:(?:`[^`]+`|--?\w[\w=-]*)(?:,? (?:`[^`]+`|--?\w[\w=-]*))*:?|[^.:\n]{1,60}:)(?= )")
_POINTS_BACK = re.compile(r"(This|These|That|Those|Such|They|Otherwise|The (former|latter)|In (this|that) case)\b")
_POINTS_AHEAD = re.compile(r"(?i)\b(table|follow\w*|below|here|these)\b")


class _Harm(IntEnum):
    """How much a cut before a piece of text harms the passages on both sides."""

    BETWEEN_BLOCKS = 0
    IN_A_LIST = 1
    FROM_ITS_CONTEXT = 2  # Before code, a footnote, or a later paragraph of an item or a description.
    IN_A_BLOCK = 3
    AFTER_A_LEAD = 4  # After a term, a label or a colon, or before a sentence that starts with "This".


class _Piece(NamedTuple):
    """A block, or one of its sentences, rows or lines."""

    text: str
    gap: str  # What stands between this piece and the one before it.
    harm: _Harm
    lead: str  # What a passage repeats first, if it starts with this piece.
    page: int | None
    closing: str = ""  # What a passage adds, if it ends with this piece.
    opens_block: bool = False


class Cutter:
    """Collects a section's blocks into passages of at most `characters` characters, each with its page.

    A passage that starts inside something repeats how that began: an option's name, the sentence that introduces a
    list or a listing, or a table's header. A table's row is never cut, unless it is longer than a passage by itself.
    """

    def __init__(self, characters: int) -> None:
        self._characters = characters
        self._pieces: list[_Piece] = []
        self._before: Block | None = None
        self._leads: dict[int, str] = {}  # By depth: the text that introduces the blocks that are deeper.

    def add(self, block: Block) -> Iterator[tuple[str, int | None]]:
        for piece in self._pieces_of(block):
            self._pieces.append(piece)
            while len(self._pieces) > 1 and len(_text_of(self._pieces)) > self._characters:
                yield self._take(self._best_cut())
        self._before = block

    def finish(self) -> Iterator[tuple[str, int | None]]:
        """Yields the section's last passage, and gets ready for the next section."""
        if self._pieces:
            yield self._take(len(self._pieces))
        self._before, self._leads = None, {}

    def _best_cut(self) -> int:
        """Returns the latest of the least harmful cuts that leave a passage of some length before them."""
        cuts, size = [], 0
        for place, piece in enumerate(self._pieces):
            if place and size >= self._characters // 5:
                cuts.append((piece.harm, -place))
            size += len(piece.text) + len(piece.gap)
        return -min(cuts)[1] if cuts else len(self._pieces) - 1

    def _take(self, count: int) -> tuple[str, int | None]:
        taken, self._pieces = self._pieces[:count], self._pieces[count:]
        return _text_of(taken), taken[0].page

    def _pieces_of(self, block: Block) -> Iterator[_Piece]:
        before, lead = self._before, self._lead_of(block)
        gap, harm = gap_between(before, block) if before else "", _harm_between(before, block)
        room = max(self._characters - len(lead), self._characters // 2)
        opening, closing, separator = "", "", "\n"
        if block.kind == "code":
            opening, closing = f"{fence_for(block.text)}\n", f"\n{fence_for(block.text)}"
            parts = block.text.split("\n")
        elif block.kind == "table":
            lines = block.text.split("\n")
            opening, parts = ("\n".join(lines[:2]) + "\n", lines[2:]) if len(lines) > 2 else ("", lines[:1])
        else:
            text = indent_of(block) + block.text
            parts, separator = [text] if len(text) <= room else _sentences_of(text), " "
        repeated = f"{name[0]} … " if separator == " " and (name := _NAME.match(block.text)) else opening
        room = max(room - len(repeated) - len(closing), self._characters // 2)
        # Rows and lines may take a whole passage each, besides what it repeats.
        width = room if separator == " " and len(block.text) + len(lead) > self._characters else self._characters
        cut = [
            (separator if not place else " ", text)
            for part in parts
            for place, text in enumerate([part] if len(part) <= width else textwrap.wrap(part, room) or [""])
        ]
        yield _Piece(opening + cut[0][1], gap, harm, lead, block.page, closing, opens_block=True)
        for gap, text in cut[1:]:
            harm = _Harm.AFTER_A_LEAD if separator == " " and _POINTS_BACK.match(text) else _Harm.IN_A_BLOCK
            yield _Piece(text, gap, harm, lead + repeated, block.page, closing)

    def _lead_of(self, block: Block) -> str:
        """Returns the text that introduces a block, and notes what the block introduces itself."""
        # An odd key is for what introduces the blocks inside a term or an item, an even one for the blocks that follow.
        before = self._before
        follows_text = before and before.kind == "paragraph" and before.level == block.level
        is_introduced = _introduces(before, block) if before and follows_text else block.kind != "paragraph"
        deepest = 2 * block.level - (not is_introduced)
        self._leads = {key: text for key, text in self._leads.items() if key <= deepest}
        leads: list[str] = []
        for text in reversed(self._leads.values()):  # The innermost ones count most.
            if sum(map(len, leads)) + len(text) <= self._characters // 3:
                leads.insert(0, text)
        if block.kind == "term":
            self._leads[2 * block.level + 1] = block.text
        elif block.kind == "item":
            name = _NAME.match(block.text)
            self._leads[2 * block.level + 1] = name[0] if name else _shortened(_sentences_of(block.text)[0])
        elif block.kind == "paragraph":
            self._leads.pop(2 * block.level, None)
            if ending := _ending_of(block.text):
                self._leads[2 * block.level] = ending
        return "".join(f"{text}\n" for text in leads)


def _text_of(pieces: Sequence[_Piece]) -> str:
    first, *rest = pieces
    text = first.lead + first.text
    for before, piece in zip(pieces, rest, strict=False):
        text += (before.closing if piece.opens_block else "") + piece.gap + piece.text
    return (text + pieces[-1].closing).strip()


def _sentences_of(text: str) -> list[str]:
    """Returns a block's sentences. An item's number stays with the first."""
    marker = found[0] if (found := re.match(r" *(\w{1,3}\.|-) ", text)) else ""
    first, *rest = sentences(text[len(marker) :]) or [""]
    return [marker + first, *rest]


def _ending_of(text: str) -> str:
    """Returns a paragraph's last sentence, with the one before if it needs that. Returns nothing if it is too long."""
    last_two = sentences(text[-3 * _LONGEST_LEAD :])[-2:]
    needs_more = last_two and (len(last_two[-1]) < _LONGEST_LABEL // 2 or _POINTS_BACK.match(last_two[-1]))
    choices = [" ".join(last_two)] if needs_more else []
    return next((choice for choice in (*choices, *last_two[-1:]) if len(choice) <= _LONGEST_LEAD), "")


def _shortened(text: str) -> str:
    return textwrap.shorten(text, _LONGEST_LEAD, placeholder=" …")


def _is_label(block: Block) -> bool:
    """True for a paragraph that only announces what follows: it ends with a colon, or is short and no sentence."""
    if block.kind not in ("paragraph", "item"):
        return False
    is_short = len(block.text) < _LONGEST_LABEL and block.text.rstrip("\"'”)")[-1:] not in ".!?。"
    is_caption = re.match(r"Table [\w.-]+[:.] ", block.text) or block.text.endswith(("as follows.", "the following."))
    return block.text.endswith(":") or (block.kind == "paragraph" and bool(is_short or is_caption))


def _introduces(paragraph: Block, block: Block) -> bool:
    """True if a block needs the paragraph before it. A table may have floated away from the text that it belongs to."""
    if block.kind == "term":
        return paragraph.text.endswith(":")
    points_ahead = block.kind != "paragraph" and _POINTS_AHEAD.search(paragraph.text[-_LONGEST_LEAD:])
    is_linked = points_ahead or _POINTS_BACK.match(block.text)
    return bool(is_linked) or _is_label(paragraph) or block.kind in ("code", "footnote")


def _harm_between(before: Block | None, block: Block) -> _Harm:
    if before is None:
        return _Harm.BETWEEN_BLOCKS
    if block.level >= before.level and (before.kind == "term" or _is_label(before)):
        return _Harm.AFTER_A_LEAD
    if block.level > before.level and len(before.text) < _LONGEST_LABEL:  # The item only names what follows.
        return _Harm.AFTER_A_LEAD
    is_inside = block.level and block.kind not in ("item", "term")
    if block.kind in ("code", "footnote") or is_inside or _POINTS_BACK.match(block.text):
        return _Harm.FROM_ITS_CONTEXT
    return _Harm.IN_A_LIST if block.kind == "item" or block.level else _Harm.BETWEEN_BLOCKS

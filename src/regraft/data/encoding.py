"""Turns records into token ids, a batch at a time.

A long document is encoded in pieces, so memory does not grow with its length.
"""

import copy
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from regraft.core.errors import InputError
from regraft.data.records import Record
from regraft.data.shapes import Chat
from regraft.data.templates import CALLS, Template, TemplateError
from regraft.data.tokenizer import chat_tokenizer, document_marks, encode

NO_LOSS = 1 << 31  # This bit is set in the id of a token that has no loss.
_BATCH_CHARACTERS = 1 << 20
_PIECE_CHARACTERS = 1 << 15
_CHARACTERS_A_TOKEN_AT_MOST = 32
_BAD_RECORDS_SHOWN = 10
# A long text is cut at a space between two letters, because no tokenizer joins what stands on both sides of one. Some
# tokenizers add a space at the start of a text. So a later piece is encoded after a lead-in word, whose tokens are then
# dropped.
_SEAM, _LEAD_IN = re.compile(r"(?<=[^\W\d_]) (?=[^\W\d_])"), "a"
_POORER_SEAM = re.compile(r"(?<=\S) (?=\S)|(?<=\n)(?=\S)")


class Piece(NamedTuple):
    """A whole conversation, or one stretch of a text."""

    place: str
    text: str  # For a conversation, this is what was said, which is used to find its copies.
    is_first: bool = True
    is_last: bool = True
    chat: Chat | None = None
    has_markup: bool = False  # True if the special tokens that the text spells are meant as those tokens.


@dataclass
class Losses:
    """Counts of the data in a source that does not reach the trainer whole."""

    empty: int = 0  # Records with no text, or with no reply.
    truncated: int = 0  # Conversations that are longer than `max_length`.
    truncated_tokens: int = 0
    cut_before_reply: int = 0
    # For each thing that the chat template drops, such as tool calls: in how many conversations.
    left_out: dict[str, int] = field(default_factory=dict)
    # For each of those things: the first place where it is dropped.
    examples: dict[str, str] = field(default_factory=dict)


class Encoder:
    """Tokenises records, and counts what is lost on the way.

    With `mark_ends` off, no end-of-text token is added to a text.
    """

    def __init__(self, tokenizer: Any, max_length: int, *, mark_ends: bool = True) -> None:
        self.losses = Losses()
        self._tokenizer, self._max_length = tokenizer, max_length
        self._opening, closing = document_marks(tokenizer)
        self._closing = closing if mark_ends else []
        self._lead_in = len(encode(tokenizer, [_LEAD_IN])[0])
        self._problems: list[str] = []
        self._special = {
            number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self._spellings = tuple(self._special.values())

    def batches(self, records: Iterable[Record]) -> Iterator[list[tuple[Piece, Any]]]:
        """Yields batches of pieces with their token ids, and raises at the end if any record was bad.

        The tokenizer works on one batch while the next batch is read.
        """
        with ThreadPoolExecutor(1) as beside:
            running = None
            for batch in self._grouped(records):
                previous, running = running, beside.submit(self._encoded, batch)
                if previous:
                    yield previous.result()
            if running:
                yield running.result()
        if self._problems:
            raise InputError("\n".join(self._problems[:_BAD_RECORDS_SHOWN]))

    def _grouped(self, records: Iterable[Record]) -> Iterator[list[Piece]]:
        batch, size = [], 0
        for piece in self._pieces(records):
            batch.append(piece)
            if (size := size + len(piece.text) + 64) > _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        yield batch

    def _pieces(self, records: Iterable[Record]) -> Iterator[Piece]:
        held, place, is_first = "", "", True
        for record in records:
            if len(self._problems) >= _BAD_RECORDS_SHOWN:
                return
            if record.content is None:
                self._problems.append(f"{record.place}: {record.problem}.")
            elif isinstance(record.content, Chat):
                turns = (turn for turn in record.content.turns if turn["role"] != "system")
                said = " ".join(f"{turn['content']} {turn.get('tool_calls', '')}" for turn in turns)
                yield Piece(record.place, said, chat=record.content)
            else:
                text, place, start = held + record.content, place if held else record.place, 0
                # A row that opens or closes with a special token was made for a trainer. Other text only spells one.
                has_markup = record.is_row and (
                    text.startswith(self._spellings) or text.rstrip().endswith(self._spellings)
                )
                for end in _seams(text):
                    yield Piece(place, text[start:end], is_first, is_last=False, has_markup=has_markup)
                    start, is_first = end, False
                held = text[start:]
                if not record.continues:
                    yield Piece(place, held, is_first, has_markup=has_markup)
                    held, is_first = "", True

    def _encoded(self, batch: list[Piece]) -> list[tuple[Piece, Any]]:
        texts = [piece for piece in batch if not piece.chat]
        encoded, found = map(self._as_spelled, texts, self._of_texts(self._tokenizer, texts)), []
        for piece in batch:
            if (ids := self._of_chat(piece) if piece.chat else self._marked(piece, next(encoded))) is not None:
                found.append((piece, ids))
        return found

    def _as_spelled(self, piece: Piece, ids: list[int]) -> list[int]:
        """Returns a piece's ids. If its text only spells a special token, that is encoded again as ordinary text."""
        if piece.has_markup or self._special.keys().isdisjoint(ids):
            return ids
        return next(self._of_texts(self._literal_tokenizer, [piece]))

    @cached_property
    def _literal_tokenizer(self) -> Any:
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.split_special_tokens = True
        if tokenizer.is_fast:
            tokenizer.backend_tokenizer.encode_special_tokens = True
        return tokenizer

    def _of_texts(self, tokenizer: Any, pieces: list[Piece]) -> Iterator[list[int]]:
        follows = [not piece.is_first and piece.text.startswith(" ") for piece in pieces]
        texts = [
            _LEAD_IN + piece.text if has_lead_in else piece.text
            for piece, has_lead_in in zip(pieces, follows, strict=True)
        ]
        return (
            ids[self._lead_in :] if has_lead_in else ids
            for ids, has_lead_in in zip(encode(tokenizer, texts), follows, strict=True)
        )

    def _marked(self, piece: Piece, ids: list[int]) -> Any:
        """Returns a piece's ids, with the tokens that open and close a document. Returns None for an empty text.

        A text that was made for another trainer may already have those tokens, and does not get them twice.
        """
        if piece.is_first and piece.is_last and not ids:
            self.losses.empty += 1
            return None
        if piece.is_first and ids[:1] != self._opening:
            ids[:0] = self._opening
        if piece.is_last and ids[-1:] != self._closing:
            ids += self._closing
        return np.fromiter(ids, np.uint32, len(ids))

    def _of_chat(self, piece: Piece) -> Any:
        """Returns a conversation's ids, with NO_LOSS set outside the replies. Returns None if it is skipped."""
        tokenizer, losses = chat_tokenizer(self._tokenizer), self.losses
        assert piece.chat
        if not tokenizer.chat_template:
            raise InputError(
                f"{piece.place}: is a conversation, and no model here has a chat template. Set model.instruct."
            )
        if not piece.chat.has_reply:
            losses.empty += 1
            return None
        try:
            text, replies, left_out = self._template.render(piece.chat)
        except TemplateError as error:
            self._problems.append(f"{piece.place}: {error}. Mend or remove the record.")
            return None
        for thing in sorted(left_out):
            losses.left_out[thing] = losses.left_out.get(thing, 0) + 1
            losses.examples.setdefault(thing, piece.place)
        if CALLS in left_out:  # Without its tool calls, the conversation would teach the model to say nothing.
            return None
        # Offsets are needed only for the part that can fit into a sequence. The rest is only counted.
        seams = [end for end in _seams(text) if end > _CHARACTERS_A_TOKEN_AT_MOST * self._max_length] + [len(text)]
        head = tokenizer(text[: seams[0]], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        rest = (Piece(piece.place, text[start:end], is_first=False) for start, end in pairwise(seams))
        lost = max(len(head["input_ids"]) - self._max_length, 0)
        lost += sum(len(ids) for later in rest for ids in self._of_texts(tokenizer, [later]))
        ids = np.array(head["input_ids"][: self._max_length], np.uint32)
        firsts, lasts = np.array(head["offset_mapping"][: self._max_length]).reshape(-1, 2).T
        is_scored = np.zeros(len(ids), bool)
        for start, end in replies:
            # Some tokenizers give a token of spaces no width.
            is_scored |= ((lasts > start) & (firsts < end)) | ((firsts == lasts) & (start < lasts) & (lasts <= end))
        losses.truncated += bool(lost)
        losses.truncated_tokens += lost
        if not is_scored[1:].any():
            losses.cut_before_reply += bool(lost)
            losses.empty += not lost
            return None
        return np.where(is_scored, ids, ids | np.uint32(NO_LOSS))

    @cached_property
    def _template(self) -> Template:
        return Template(chat_tokenizer(self._tokenizer))


def _seams(text: str) -> Iterator[int]:
    """Yields the positions at which to cut a long text into pieces.

    A text with no spaces is cut at the end of a line, or else anywhere, which may change a token at the cut.
    """
    start = 0
    while len(text) - start > 2 * _PIECE_CHARACTERS:
        least, most = start + _PIECE_CHARACTERS, start + 2 * _PIECE_CHARACTERS - 1
        seam = _SEAM.search(text, least, most) or _POORER_SEAM.search(text, least, most)
        yield (start := seam.start() if seam else least)

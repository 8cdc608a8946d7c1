"""The trainer's sequences: texts packed end to end, and one sequence for each conversation.

A sequence is read from the disk only when it is asked for.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from regraft.data.encoding import NO_LOSS
from regraft.data.store import Store

IGNORED = -100
_TOKENS_AT_ONCE = 1 << 20

# One sequence. It has `input_ids`; `scored`, which says which tokens have a loss, and is empty if all do; and perhaps
# `starts`, the positions at which further documents begin.
Row = dict[str, list[int]]


class Packed:
    """The sequences that are made from the `chosen` documents of one store.

    With `starts` or `ends`, only that stretch of each document is used.
    """

    def __init__(self, store: Store, chosen: Any, length: int, starts: Any = None, ends: Any = None) -> None:
        self.cut_starts, self.cut_ends = starts, ends
        starts, ends = store.starts if starts is None else starts, store.ends if ends is None else ends
        is_chat = store.documents["is_chat"]
        self.store, self.length, self.documents = store, length, int(chosen.sum())
        self.chosen = chosen
        self._chats = np.stack([starts[chosen & is_chat], ends[chosen & is_chat]], axis=1)
        self._starts = starts[chosen & ~is_chat]
        self._edges = np.concatenate([[0], np.cumsum(ends[chosen & ~is_chat] - self._starts)])
        whole, rest = divmod(int(self._edges[-1]), length)
        self._text_rows = whole + (rest > 1)
        self._text_tokens = whole * length + (rest if rest > 1 else 0)

    def __len__(self) -> int:
        return self._text_rows + len(self._chats)

    def __getitem__(self, index: int) -> Row:
        if index >= self._text_rows:
            return row_of(self.store.tokens(*self._chats[index - self._text_rows].tolist()))
        parts = list(self._text(index * self.length, min((index + 1) * self.length, self._text_tokens)))
        return {**row_of(np.concatenate(parts)), "starts": list(accumulate(map(len, parts[:-1])))}

    def token_count(self, indices: Any = None) -> int:
        """Returns the number of tokens in the sequences that `indices` name, or in all sequences."""
        text = np.diff(np.minimum(np.arange(self._text_rows + 1) * self.length, self._text_tokens))
        lengths = np.concatenate([text, self._chats[:, 1] - self._chats[:, 0]])
        return int((lengths if indices is None else lengths[indices]).sum())

    def stream(self) -> Iterator[Any]:
        """Yields all tokens of the chosen documents, in long arrays."""
        starts = np.concatenate([self._starts, self._chats[:, 0]])
        ends = np.concatenate([self._starts + np.diff(self._edges), self._chats[:, 1]])
        gaps = np.flatnonzero(starts[1:] != ends[:-1])
        for start, end in zip(starts[np.r_[0, gaps + 1]], ends[np.r_[gaps, -1]], strict=True) if len(starts) else ():
            for first in range(start, end, _TOKENS_AT_ONCE):
                yield self.store.tokens(first, min(first + _TOKENS_AT_ONCE, end))

    def _text(self, position: int, stop: int) -> Iterator[Any]:
        document = int(np.searchsorted(self._edges, position, "right")) - 1
        while position < stop:
            start = int(self._starts[document] + position - self._edges[document])
            count = int(min(self._edges[document + 1], stop)) - position
            yield self.store.tokens(start, start + count)
            position, document = position + count, document + 1


class Rows:
    """The sequences of several sources, end to end.

    For each source, `indices` names the sequences that are used. None stands for all of them.
    """

    def __init__(self, parts: Sequence[Packed], indices: Sequence[Any] = ()) -> None:
        self.parts, self.indices = parts, indices or [None] * len(parts)
        pairs = list(zip(parts, self.indices, strict=True))
        self._edges = [0, *accumulate(len(part if chosen is None else chosen) for part, chosen in pairs)]
        self.token_counts = [part.token_count(chosen) for part, chosen in pairs]

    def followed_by(self, part: Packed, indices: Any) -> "Rows":
        return Rows([*self.parts, part], [*self.indices, indices])

    def __len__(self) -> int:
        return self._edges[-1]

    def __getitem__(self, index: int) -> Row:
        if not 0 <= index < len(self):
            raise IndexError(index)
        part = bisect_right(self._edges, index) - 1
        within, chosen = index - self._edges[part], self.indices[part]
        return self.parts[part][int(within if chosen is None else chosen[within])]


def row_of(tokens: Any) -> Row:
    """Turns stored tokens, which may have the bit NO_LOSS set, into a sequence for the trainer."""
    is_scored = tokens < NO_LOSS
    return {
        "input_ids": (tokens & np.uint32(NO_LOSS - 1)).tolist(),
        "scored": [] if is_scored.all() else is_scored.tolist(),
    }


def labels_of(row: Row, *, isolated: bool) -> list[int]:
    """Returns a sequence's labels, with IGNORED for the tokens that have no loss.

    With `isolated`, a document sees no earlier document, so its first token cannot be predicted and has no loss.
    """
    labels = list(row["input_ids"])
    if row["scored"]:
        return [token if is_scored else IGNORED for token, is_scored in zip(labels, row["scored"], strict=True)]
    starts = row.get("starts", []) if isolated else []
    # If no token had a loss, the step's loss would be NaN.
    for start in starts if len(starts) < len(labels) - 1 else ():
        labels[start] = IGNORED
    return labels


def collate(rows: list[Row], *, isolated: bool = False) -> dict[str, Any]:
    """Joins sequences into a batch, padded on the right.

    No attention mask is needed: in a causal model, no token sees the padding after it. In a batch with no mask,
    transformers takes a position of 0 for the start of another document.
    """
    import torch

    ids = torch.zeros(len(rows), max(len(row["input_ids"]) for row in rows), dtype=torch.long)
    labels, positions = torch.full_like(ids, IGNORED), torch.arange(ids.shape[1]).repeat(len(rows), 1)
    for index, row in enumerate(rows):
        ids[index, : len(row["input_ids"])] = torch.tensor(row["input_ids"])
        labels[index, : len(row["input_ids"])] = torch.tensor(labels_of(row, isolated=isolated))
        for start in row.get("starts", []) if isolated else []:
            positions[index, start:] = torch.arange(ids.shape[1] - start)
    return {"input_ids": ids, "labels": labels} | ({"position_ids": positions} if isolated else {})

"""Collects the passages to write about: those of the documents that are trained on, each once."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

from regraft.core.errors import InputError
from regraft.core.keys import key_of
from regraft.data.files import Ledger
from regraft.data.passages import Passage, documents_in, passages_in
from regraft.data.records import read_records
from regraft.data.selection import select
from regraft.data.settings import TOKEN_CACHE
from regraft.data.wording import words
from regraft.stages.synthesize.filters import TokenCount
from regraft.stages.synthesize.plan import Synthesis

_FEWEST_WORDS = 4


class Corpus:
    """The passages to write about. They are kept in the file `spool`, and can be iterated over many times."""

    def __init__(self, plan: Synthesis, tokenizer: Any, count: TokenCount, spool: IO[str]) -> None:
        self._spool, self.passages, self.tokens, self.too_short = spool, 0, 0, 0
        seen = set()
        for passage in _passages(plan, tokenizer):
            if len(words(passage.text)) < _FEWEST_WORDS:
                self.too_short += 1
            elif (key := key_of(passage[1:])) not in seen:
                seen.add(key)
                print(json.dumps(passage), file=spool)
                self.passages, self.tokens = self.passages + 1, self.tokens + count(passage.titled())
        if not self.passages:
            raise InputError(
                f"{plan.data.train[0].path}: holds no text to write about. "
                "Put documents into data.train, and not only conversations."
            )

    def __iter__(self) -> Iterator[Passage]:
        self._spool.seek(0)
        return (Passage(*json.loads(line)) for line in self._spool)


def _passages(plan: Synthesis, tokenizer: Any) -> Iterator[Passage]:
    """Yields the passages of the training documents that are neither held out nor removed as copies."""
    cache, settings = plan.root / TOKEN_CACHE, plan.data
    selection = select(settings, tokenizer, cache, plan.evaluated)
    if selection.held_out.cuts is not None:
        raise InputError(
            f"{settings.train[0].path}: is one document, and texts about it would give its held-out end away. "
            "Name data.validation, in place of data.validation_fraction."
        )
    for source, part in zip(settings.train, selection.train.parts, strict=False):
        stored = zip(part.store.places(), part.chosen, strict=True)
        place, is_trained = next(stored)
        for document in documents_in(read_records(source, settings, cache, Ledger())):
            first = next(document)
            if first.place == place:  # A record with no text has no document in the store.
                if is_trained:
                    yield from passages_in(chain([first], document), plan.settings.passage_characters)
                place, is_trained = next(stored, ("", False))

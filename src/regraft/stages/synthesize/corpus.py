"""Collects the passages to write about, and keeps them under ROOT.

Replies are stored by their passage, and have been paid for. So a run keeps its passages for as long as its documents
stay the same, even if another version of regraft or of a converter would cut them differently.
"""

import json
import os
from collections.abc import Iterator
from typing import Any

from regraft.core.errors import InputError
from regraft.core.keys import key_of
from regraft.data.files import content_of_file, files_of
from regraft.data.kept_passages import FORMAT_VERSION, documents_behind, kept_passages
from regraft.data.passages import Passage
from regraft.data.selection import select
from regraft.data.settings import PASSAGES, TOKEN_CACHE
from regraft.data.trained_passages import trained_passages
from regraft.data.wording import spelled
from regraft.stages.synthesize.filters import TokenCount
from regraft.stages.synthesize.plan import Synthesis

_FEWEST_WORDS = 4


class Corpus:
    """The passages to write about: those of the documents that are trained on, each once.

    `key` is the result of `documents_key`. The passages can be iterated over many times.
    """

    def __init__(self, plan: Synthesis, tokenizer: Any, count: TokenCount, key: str) -> None:
        self._path = plan.root / PASSAGES
        if documents_behind(self._path) != key:
            self._write(plan, tokenizer, key)
        self.passages = self.tokens = self.too_short = 0
        for passage in kept_passages(self._path):
            if _is_too_short(passage):
                self.too_short += 1
            else:
                self.passages, self.tokens = self.passages + 1, self.tokens + count(passage.titled())
        if not self.passages:
            raise InputError(
                f"{plan.data.train[0].path}: holds no text to write about. "
                "Put documents into data.train, and not only conversations."
            )

    def __iter__(self) -> Iterator[Passage]:
        return (passage for passage in kept_passages(self._path) if not _is_too_short(passage))

    def _write(self, plan: Synthesis, tokenizer: Any, key: str) -> None:
        selection = select(plan.data, tokenizer, plan.root / TOKEN_CACHE, plan.evaluated)
        if selection.held_out.cuts is not None:
            raise InputError(
                f"{plan.data.train[0].path}: is one document, and texts about it would give its held-out end away. "
                "Name data.validation, in place of data.validation_fraction."
            )
        draft, seen = self._path.with_name(f".{self._path.name}.draft"), set()
        try:
            with draft.open("w", encoding="ascii") as file:
                print(json.dumps({"format_version": FORMAT_VERSION, "documents": key}), file=file)
                for passage in trained_passages(plan.data, selection, plan.settings.passage_characters):
                    if (content := key_of(passage.content)) not in seen:
                        seen.add(content)
                        print(json.dumps(passage._asdict()), file=file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)


def _is_too_short(passage: Passage) -> bool:
    return len(spelled(passage.text)) < _FEWEST_WORDS


def documents_key(plan: Synthesis, tokenizer: Any) -> str:
    """Returns a key of all that the user decides about the passages. It stays the same if the run is moved."""
    sources = [
        [
            [(path.name, content_of_file(path)) for path in files_of(source)] or source.path,
            source.model_dump(exclude={"path", "weight"}, exclude_defaults=True),
        ]
        for source in (*plan.data.train, *plan.data.validation, *(plan.evaluated if plan.data.deduplicate else ()))
    ]
    choice = plan.data.model_dump(include={"validation_fraction", "deduplicate", "text_field", "messages_field"})
    # Which documents are held out depends on their tokens.
    vocabulary = sorted(tokenizer.get_vocab()) if plan.data.validation_fraction else None
    return key_of([sources, len(plan.data.train), choice, vocabulary, plan.settings.passage_characters])

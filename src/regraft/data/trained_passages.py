"""The passages of the documents that a run trains on, and of those that it holds out."""

from collections.abc import Iterator
from itertools import chain

from regraft.data.files import Ledger
from regraft.data.passages import Passage, documents_in, passages_in
from regraft.data.records import read_records
from regraft.data.rows import Rows
from regraft.data.selection import Selection
from regraft.data.settings import DataSettings, DataSource


def trained_passages(settings: DataSettings, selection: Selection, characters: int) -> Iterator[Passage]:
    """Yields the passages of the training documents that are neither held out nor removed as copies."""
    return _passages_of(settings.train, selection.train, settings, characters)


def held_out_passages(settings: DataSettings, selection: Selection, characters: int) -> Iterator[Passage]:
    """Yields the passages of the validation documents."""
    if selection.validation:
        yield from _passages_of(settings.validation or settings.train[:1], selection.validation, settings, characters)


def _passages_of(sources: list[DataSource], rows: Rows, settings: DataSettings, characters: int) -> Iterator[Passage]:
    for source, part in zip(sources, rows.parts, strict=False):
        stored = zip(part.store.places(), part.chosen, strict=True)
        place, is_chosen = next(stored)
        for document in documents_in(read_records(source, settings, Ledger())):
            first = next(document)
            if first.place == place:  # A record with no text has no document in the store.
                if is_chosen:
                    yield from passages_in(chain([first], document), source, characters)
                place, is_chosen = next(stored, ("", False))

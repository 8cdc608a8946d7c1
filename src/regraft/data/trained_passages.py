"""The passages of the documents that a run trains on."""

from collections.abc import Iterator
from itertools import chain

from regraft.data.files import Ledger
from regraft.data.passages import Passage, documents_in, passages_in
from regraft.data.records import read_records
from regraft.data.selection import Selection
from regraft.data.settings import DataSettings


def trained_passages(settings: DataSettings, selection: Selection, characters: int) -> Iterator[Passage]:
    """Yields the passages of the training documents that are neither held out nor removed as copies."""
    for source, part in zip(settings.train, selection.train.parts, strict=False):
        stored = zip(part.store.places(), part.chosen, strict=True)
        place, is_trained = next(stored)
        for document in documents_in(read_records(source, settings, Ledger())):
            first = next(document)
            if first.place == place:  # A record with no text has no document in the store.
                if is_trained:
                    yield from passages_in(chain([first], document), source, characters)
                place, is_trained = next(stored, ("", False))

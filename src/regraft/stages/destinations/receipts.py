"""Stores where a run must upload to, and a receipt for each upload that was verified.

Both are kept in ROOT/.regraft/records, so that every command, whatever its settings, keeps the files that are not
uploaded yet.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.weights.blocks import FileRecord
from regraft.core.keys import literal_key
from regraft.graft.manifest import MANIFEST
from regraft.run.keeping import Run
from regraft.run.model import Model, scores_by_name
from regraft.run.record import RUN, Entry, Record, changing, entry_of, record_of
from regraft.run.resuming import files_key
from regraft.run.scores import best_of, content_key
from regraft.stages.destinations.store import inside
from regraft.stages.destinations.transfer import reaching

VARIANTS_FOLDER = "gguf"  # Inside a published graft.

# Each area is a folder of the backup. `others` has the user's own files that clean-up left in a checkpoint, and
# `outputs` the files that stages have written for a model.
Area = Literal["resume", "weights", "grafts", "undo", "others", "outputs", "undo-inputs", "synthetic", "replies"]
OWN_WEIGHTS: tuple[Area, ...] = ("resume", "weights")  # The areas whose copies give the weights without a graft.
_OF_THE_RUN: tuple[Area, ...] = ("undo-inputs", "synthetic", "replies")  # The areas that belong to no single model.

log = logging.getLogger(__name__)


class Receipt(BaseModel):
    """The stored proof of one upload: the destination and folder where its verified copy is."""

    url: str
    folder: str
    seal: str = ""  # The store's own fingerprint of the files, which shows without a download that none has changed.
    key: str = ""  # Covers the destination and the files. The receipt counts only while that key is still today's.
    rewritten: dict[str, FileRecord] = {}  # Files of a published graft that were sent without their local paths.

    @property
    def place(self) -> str:
        return inside(self.url, self.folder)


class Destinations(Entry):
    """The entry in the run's record that says where the run publishes and backs up, and under which id."""

    key_in_record = "destinations"

    run_id: str = ""
    to: str = ""  # A key of `publish.to`. Empty if nothing is to be published.
    grafts: str = "all"  # `publish.grafts`.
    published: list[str] = []  # The names of the published models, the latest last.
    backup: str = ""  # A key of `publish.backup`. Empty if nothing is to be backed up.
    head: str = ""  # The key of the backup's newest checkpoint, when this run last sent or fetched one.
    is_restoring: bool = False  # The newest checkpoint has been fetched, and the older ones are still to come.


class Published(Entry):
    """The entry in a model's record that says where its graft was published."""

    key_in_record = "publish"

    receipt: Receipt | None = None


class BackedUp(Entry):
    """The entry in a model's record that says where its copies in the backup are.

    The run's record has such an entry too, for files that belong to no single model.
    """

    key_in_record = "backup"

    receipts: dict[str, Receipt] = {}
    restored_as: list[str] = []  # Each key covers the model's fingerprint here, and the one that the backup has for it.


def destinations_of(root: Path) -> Destinations:
    return entry_of(root, RUN, Destinations)


def expect(root: Path, **values: str | bool) -> None:
    """Stores these values in the `Destinations` entry of the run's record.

    Touches no file if they are stored already.
    """
    if (known := destinations_of(root)) != known.model_copy(update=values):
        with changing(root, RUN, Destinations) as destinations:
            for field, value in values.items():
                setattr(destinations, field, value)


def published_files(model: Model, receipt: Receipt) -> dict[str, FileRecord]:
    """Returns the files of a published graft by their names in its folder there, without its manifest."""
    assert model.manifest
    rewritten = {name: file for name, file in receipt.rewritten.items() if name != MANIFEST}
    variants = model.variants.files if model.variants else {}
    return model.manifest.files | rewritten | {f"{VARIANTS_FOLDER}/{name}": file for name, file in variants.items()}


class Receipts:
    """Looks up and stores the receipts that say which of a run's files are published or backed up.

    It reads each model's record once, or takes it from the given `models`.
    """

    def __init__(self, root: Path, models: Iterable[Model] = (), of_the_run: Record | None = None) -> None:
        self._root, self._records = root, {model.name: model.record for model in models}
        if of_the_run:
            self._records[RUN] = of_the_run

    @classmethod
    def of(cls, run: Run) -> "Receipts":
        return cls(run.root, run.models, run.record)

    @property
    def expected(self) -> Destinations:
        return self._record(RUN).get(Destinations)

    def published(self, model: Model) -> Receipt | None:
        """Returns the receipt for a model's published graft, or None if it is not published.

        A receipt counts only if the graft, its scores, its variants and the destination are all unchanged.
        """
        receipt = model.record.get(Published).receipt
        return receipt if receipt and model.manifest and receipt.key == self._graft_key(model) else None

    def unpublished(self, models: Sequence[Model]) -> list[Model]:
        """Returns the models that are still to be published, including those that still await the quality gate."""
        if not self.expected.to:
            return []
        best = best_of(scores_by_name(models))
        wanted = (model for model in models if self.expected.grafts == "all" or model.name == best)
        return [model for model in wanted if model.has_graft and not (model.failed_the_gate or self.published(model))]

    def note_published(self, model: Model, receipt: Receipt) -> None:
        with changing(self._root, RUN, Destinations) as destinations:
            destinations.published = [*(name for name in destinations.published if name != model.name), model.name]
        with changing(self._root, model.name, Published) as entry:
            entry.receipt = receipt.model_copy(update={"key": self._graft_key(model)})

    def forget_published(self, name: str) -> None:
        with changing(self._root, name, Published) as entry:
            entry.receipt = None

    def last_sent(self, name: str, area: Area) -> Receipt | None:
        """Returns the receipt for a model's latest upload to this area of today's backup, or None.

        The local files may have changed or gone since.
        """
        record, place = _place_of_receipt(name, area)
        receipt = self._record(record).get(BackedUp).receipts.get(place)
        return receipt if receipt and receipt.key.startswith(f"{self.expected.backup}-") else None

    def in_backup(self, name: str, area: Area, key: str) -> Receipt | None:
        """Returns the receipt for a model's copy in an area of the backup, if the copied files had this `key`."""
        receipt = self.last_sent(name, area)
        return receipt if receipt and receipt.key == f"{self.expected.backup}-{key}" else None

    def resumable_copy(self, checkpoint: Checkpoint) -> Receipt | None:
        """Returns the receipt which shows that the whole checkpoint, as it is now, is in the backup.

        None if it is not.
        """
        with suppress(FileNotFoundError):
            if self.last_sent(checkpoint.name, "resume"):
                return self.in_backup(checkpoint.name, "resume", files_key(checkpoint.folder, checkpoint.files))
        return None

    def note_in_backup(self, name: str, area: Area, key: str, receipt: Receipt) -> None:
        record, place = _place_of_receipt(name, area)
        with changing(self._root, record, BackedUp) as entry:
            entry.receipts[place] = receipt.model_copy(update={"key": f"{literal_key(receipt.url)}-{key}"})

    def forget_in_backup(self, name: str, *areas: Area) -> None:
        for record, place in (_place_of_receipt(name, area) for area in areas):
            with changing(self._root, record, BackedUp) as entry:
                entry.receipts.pop(place, None)

    def _record(self, name: str) -> Record:
        if name not in self._records:
            self._records[name] = record_of(self._root, name)
        return self._records[name]

    def _graft_key(self, model: Model) -> str:
        """Returns a key that changes whenever a graft must be published again.

        It covers the destination, the graft's files and its variants, and also its tests, since the model card gives
        the scores.
        """
        assert model.manifest
        parts = [self.expected.to, self.expected.grafts, content_key(model.manifest)]
        parts.append(model.scores.measured_with if model.scores else "")
        if model.variants:
            parts.append(literal_key(sorted((name, file.hash) for name, file in model.variants.files.items())))
        return "-".join(parts)


def _place_of_receipt(name: str, area: Area) -> tuple[str, str]:
    """Returns the name of the record that holds a backup's receipt, and the receipt's key in that record."""
    return (RUN, f"{area}/{name}") if area in _OF_THE_RUN else (name, area)


class Claim(NamedTuple):
    """The files that should be at a destination, according to the receipt for one upload."""

    name: str
    area: Area | None  # None for a published graft.
    receipt: Receipt
    sizes: Mapping[str, int | None]  # By each file's name at the destination. None stands for any size.


def claims_of_published(root: Path, models: Iterable[Model]) -> Iterator[Claim]:
    receipts = Receipts(root)
    for model in models:
        if receipt := receipts.published(model):
            sizes = {inside(receipt.folder, name): file.size for name, file in published_files(model, receipt).items()}
            yield Claim(model.name, None, receipt, {**sizes, inside(receipt.folder, MANIFEST): None})


def forget_false_claims(root: Path, claims: Iterable[Claim], *, are_few: bool = False) -> None:
    """Checks that uploaded files are still there with the right sizes, and forgets the receipts of those that are not.

    It lists each destination once or, if the claims `are_few`, only their own folders.
    """
    for url, group in groupby(sorted(claims, key=lambda claim: claim.receipt.url), lambda claim: claim.receipt.url):
        of_this_url = list(group)
        with reaching(url) as store:
            folders = {claim.receipt.folder for claim in of_this_url} if are_few else {""}
            there = {inside(folder, name): file for folder in folders for name, file in store.listing(folder).items()}
        for claim in of_this_url:
            if any(name not in there or size not in (None, there[name].size) for name, size in claim.sizes.items()):
                log.warning("%s is no longer whole, so it is to be sent again", claim.receipt.place)
                if claim.area:
                    Receipts(root).forget_in_backup(claim.name, claim.area)
                else:
                    Receipts(root).forget_published(claim.name)

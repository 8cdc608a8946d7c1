"""A cleaned-up checkpoint as an input like any other. The decoder is imported only when its values are wanted."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from regraft.checkpoints.layouts.places import checkpoint_of, graft_inside, is_apart
from regraft.checkpoints.layouts.registry import fingerprint, has_whole_weights
from regraft.checkpoints.weights.index import WEIGHT_FILES, Weights, find_entry_file
from regraft.core.errors import DamagedOutputError, InputError
from regraft.core.storage import hidden_sibling
from regraft.graft.manifest import MANIFEST, InputRecord, Manifest, read_manifest
from regraft.graft.sources import Name, ResidualSource, Source
from regraft.graft.undo.inputs import copies_near
from regraft.graft.undo.record import CORRECTIONS, KEPT, UndoRecord, check_files, read_record, record_folder, records_of

if TYPE_CHECKING:
    from regraft.graft.undo.rebuilding import Rebuilder


@dataclass(frozen=True)
class Cleaned(Source):
    """`folder` holds the checkpoint's small files, inside the record."""

    graft: Path
    undo: UndoRecord
    given: dict[str, str] = field(default_factory=dict)  # Inputs that the user has named, by role.
    only_given: bool = False  # Whether those rule out the record's own.

    @property
    def undo_folder(self) -> Path:
        return self.folder.parent

    @property
    def is_kept_whole(self) -> bool:
        return CORRECTIONS not in self.undo.files

    def record(self) -> InputRecord:
        return InputRecord(self.location, self.undo.checkpoint)

    def weights(self, *, read_once: bool = False) -> Weights:
        if self.is_kept_whole:
            check_files(self.undo_folder, self.undo)
            return super().weights()
        return Weights(self.rebuilder().tensors(), {}, self.undo.read_from)

    def rebuilder(self) -> "Rebuilder":
        from regraft.graft.undo.rebuilding import Rebuilder, inputs_to_try

        copies = copies_near(self.undo_folder, self.graft)
        candidates = inputs_to_try(self.undo, self.given, copies, only_given=self.only_given)
        return Rebuilder(self.undo_folder, self.undo, self.graft, candidates)


def locate_checkpoint(name: Name, residual_source: ResidualSource | None = None, graft: Path | None = None) -> Source:
    """Its own files while it has them, and after clean-up its undo record. The residual may have been its graft's.

    `graft` is where that is, if not in the checkpoint's folder. `name` may then be either.
    """
    location = Source.location_of(name)
    place = checkpoint_of(graft) if graft else Path(location)
    if not place.is_absolute():  # A hub id.
        return Source.locate(name)
    graft = graft if graft and (graft.is_dir() or records_of(graft)) else graft_in(place)
    if (graft.is_dir() or records_of(graft)) and not is_intact(place, graft):
        if cleaned := find_cleaned(str(place), graft, None):
            return replace(cleaned, given=residual_source.pinned() if residual_source else {})
        if _manifest_of(graft):
            raise no_record(place if graft == graft_in(place) else graft)
    return Source.locate(place)


def graft_named(name: Name) -> Path | None:
    """In the folder of `merge --out`, a graft whose checkpoint is cleaned up is all that can be named of that."""
    path = Path(Source.location_of(name))
    return path if path.is_absolute() and is_apart(path.parent) and records_of(path) else None


def is_intact(checkpoint: Path, graft: Path | None = None) -> bool:
    """Whether it has weights of its own. A file that clean-up passed over, such as an average of them, is not that."""
    manifest = _manifest_of(graft := graft or graft_in(checkpoint))
    if manifest and manifest.inputs["checkpoint"].fingerprint == fingerprint(checkpoint):
        return True
    if manifest and (entry := find_entry_file(checkpoint)):
        folder = record_folder(graft, manifest)
        if folder.is_dir() and read_record(folder).left.get(entry.name) == entry.stat().st_size:
            return False
        is_unread = not manifest.report.read_from.endswith(entry.name) and not entry.name.startswith(WEIGHT_FILES)
        if is_unread and entry.stat().st_mtime_ns <= (graft / MANIFEST).stat().st_mtime_ns:
            return False
    return has_whole_weights(checkpoint)


def graft_in(checkpoint: Path) -> Path:
    """Where two renames replace a graft, a kill between them leaves the old one under a hidden name."""
    old = hidden_sibling(graft := graft_inside(checkpoint), "old")
    return old if old.is_dir() and not graft.exists() else graft


def find_cleaned(location: str, graft: Path, folder: Path | None) -> Cleaned | None:
    """With the record in `folder`, or else the one beside `graft`. None if there is none."""
    if folder is None and (manifest := _manifest_of(graft)):
        folder = record_folder(graft, manifest)
    elif folder is None and len(records := records_of(graft)) == 1:  # Its hashes will show if it is not the one.
        folder = records[0]
    return Cleaned(location, folder / KEPT, graft, read_record(folder)) if folder and folder.is_dir() else None


def no_record(checkpoint: Path) -> InputError:
    return InputError(
        f"{checkpoint}: its own weights are gone, and it has no undo record: it was cleaned up by a release that kept "
        "none, or with `retention.undo: none`. Restore it from a copy, or take weights that are only close to the "
        f"trained ones: `regraft ungraft {checkpoint} --out DIR --approximate`."
    )


def _manifest_of(graft: Path) -> Manifest | None:
    with suppress(DamagedOutputError):
        if (graft / MANIFEST).is_file() and "checkpoint" in (manifest := read_manifest(graft)).inputs:
            return manifest
    return None

"""Lets a checkpoint whose weights were deleted by clean-up be read like any other, through its undo record.

The code that rebuilds the weights is imported only when their values are read.
"""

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
    """A checkpoint whose weights are rebuilt from its graft and its undo record.

    `folder` is the folder inside the record that holds the checkpoint's small files.
    """

    graft: Path
    undo: UndoRecord
    given: dict[str, str] = field(default_factory=dict)  # Inputs that the user has named, by role.
    only_given: bool = False  # If true, an input in `given` is the only one tried for its role.

    @property
    def undo_folder(self) -> Path:
        return self.folder.parent

    @property
    def is_kept_whole(self) -> bool:
        """True if the undo record holds a full copy of the checkpoint's weights, as it does for a LoRA adapter."""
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
    """Returns a checkpoint to read: from its own files, or through its undo record if clean-up has deleted those.

    The models in `residual_source` are also tried for rebuilding the weights, since the checkpoint's graft may have
    been made from them. `graft` is the graft's folder, if that is not inside the checkpoint's. `name` can then be
    either folder.
    """
    location = Source.location_of(name)
    place = checkpoint_of(graft) if graft else Path(location)
    if not place.is_absolute():  # `name` is a hub id.
        return Source.locate(name)
    graft = graft if graft and (graft.is_dir() or records_of(graft)) else graft_in(place)
    if (graft.is_dir() or records_of(graft)) and not is_intact(place, graft):
        if cleaned := find_cleaned(str(place), graft, None):
            return replace(cleaned, given=residual_source.pinned() if residual_source else {})
        if _manifest_of(graft):
            raise no_record(place if graft == graft_in(place) else graft)
    return Source.locate(place)


def graft_named(name: Name) -> Path | None:
    """Returns `name` as a path if it is a graft in the folder of `merge --out` and has an undo record.

    Once its checkpoint is cleaned up, such a graft is the only folder left by which a user can name the checkpoint.
    """
    path = Path(Source.location_of(name))
    return path if path.is_absolute() and is_apart(path.parent) and records_of(path) else None


def is_intact(checkpoint: Path, graft: Path | None = None) -> bool:
    """True if a checkpoint still has its own weights, so that they need not be rebuilt from its undo record.

    Another weight file that clean-up left in the folder, such as a moving average, does not count.
    """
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
    """Returns the folder of the graft inside a checkpoint.

    Where replacing a graft takes two renames, a kill between them leaves the old graft under a hidden name. That hidden
    folder is then returned.
    """
    old = hidden_sibling(graft := graft_inside(checkpoint), "old")
    return old if old.is_dir() and not graft.exists() else graft


def find_cleaned(location: str, graft: Path, folder: Path | None) -> Cleaned | None:
    """Returns a checkpoint whose weights clean-up has deleted, to be read through its undo record.

    The undo record is the one in `folder`, or else the one beside `graft`. Returns None if there is no such record.
    """
    if folder is None and (manifest := _manifest_of(graft)):
        folder = record_folder(graft, manifest)
    # If the only record belongs to another graft, its hashes will show that.
    elif folder is None and len(records := records_of(graft)) == 1:
        folder = records[0]
    return Cleaned(location, folder / KEPT, graft, read_record(folder)) if folder and folder.is_dir() else None


def no_record(checkpoint: Path) -> InputError:
    """Returns the error for a checkpoint that has neither weights nor an undo record."""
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

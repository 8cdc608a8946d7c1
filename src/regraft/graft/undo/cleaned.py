"""A cleaned-up checkpoint as an input like any other. The decoder is imported only when its values are wanted."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from regraft.errors import DamagedOutputError, InputError
from regraft.graft.manifest import MANIFEST, InputRecord, Manifest, read_manifest
from regraft.graft.sources import Name, ResidualSource, Source
from regraft.graft.undo.record import CORRECTIONS, KEPT, UndoRecord, check_files, read_record, record_folder, records_in
from regraft.layouts.model_files import GRAFT_FOLDER
from regraft.layouts.registry import fingerprint, has_whole_weights
from regraft.storage import hidden_sibling
from regraft.weights.index import WEIGHT_FILES, Weights, find_entry_file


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
        from regraft.graft.undo.rebuilding import Rebuilder, inputs_to_try

        candidates = inputs_to_try(self.undo, self.given, only_given=self.only_given)
        return Weights(
            Rebuilder(self.undo_folder, self.undo, self.graft, candidates).tensors(), {}, self.undo.read_from
        )


def locate_checkpoint(name: Name, residual_source: ResidualSource | None = None) -> Source:
    """Its own files while it has them, and after clean-up its undo record. The residual may have been its graft's."""
    source = Source.locate(name)
    graft = graft_in(source.folder)
    if not (graft.is_dir() or records_in(source.folder)) or is_intact(source.folder):
        return source
    if cleaned := find_cleaned(source.location, graft, None):
        return replace(cleaned, given=residual_source.pinned() if residual_source else {})
    if _manifest_of(graft):
        raise no_record(source.folder)
    return source


def is_intact(checkpoint: Path) -> bool:
    """Whether it has weights of its own. A file that clean-up passed over, such as an average of them, is not that."""
    manifest = _manifest_of(graft_in(checkpoint))
    if manifest and manifest.inputs["checkpoint"].fingerprint == fingerprint(checkpoint):
        return True
    if manifest and (entry := find_entry_file(checkpoint)):
        folder = record_folder(checkpoint, manifest)
        if folder.is_dir() and read_record(folder).left.get(entry.name) == entry.stat().st_size:
            return False
        is_unread = not manifest.report.read_from.endswith(entry.name) and not entry.name.startswith(WEIGHT_FILES)
        if is_unread and entry.stat().st_mtime_ns <= (graft_in(checkpoint) / MANIFEST).stat().st_mtime_ns:
            return False
    return has_whole_weights(checkpoint)


def graft_in(checkpoint: Path) -> Path:
    """Where two renames replace a graft, a kill between them leaves the old one under a hidden name."""
    graft, old = checkpoint / GRAFT_FOLDER, hidden_sibling(checkpoint / GRAFT_FOLDER, "old")
    return old if old.is_dir() and not graft.exists() else graft


def find_cleaned(location: str, graft: Path, folder: Path | None) -> Cleaned | None:
    """With the record in `folder`, or else the one beside `graft`. None if there is none."""
    if folder is None and (manifest := _manifest_of(graft)):
        folder = record_folder(graft.parent, manifest)
    elif folder is None and len(records := records_in(graft.parent)) == 1:  # Its hashes will show if it is not the one.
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

"""Reads what one checkpoint's folder and the markers say, and judges nothing. For one that is done, it opens no file
but the manifest, the lists of the undo record and the export, and the scores."""

import glob
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.model_files import ADAPTER_CONFIG
from regraft.checkpoints.layouts.places import graft_inside
from regraft.checkpoints.weights.index import open_weights
from regraft.core.errors import LaterFormatError, RegraftError
from regraft.graft.manifest import MANIFEST, Manifest, read_manifest
from regraft.graft.undo.cleaned import is_intact
from regraft.graft.undo.record import RECORD, UndoRecord, damaged, read_record, record_folder, records_of
from regraft.graft.verify import check_files, check_sizes, edited_files, small_files, wrong_sizes
from regraft.run.exports import Export, read_export, scores_name
from regraft.run.listing import earned_key, left_key, unfinished_deletion
from regraft.run.markers import Markers
from regraft.run.scores import Scores, content_key, read_scores


@dataclass(frozen=True)
class GraftFacts:
    exists: bool = False
    manifest: Manifest | None = None
    flaw: str | None = None  # Why it is not whole. Without a manifest: why its weights are not.
    edited: tuple[str, ...] = ()
    refusal: str | None = None  # A later release wrote it, or its record.
    is_read_back: bool = False
    written_ns: int = 0
    record: UndoRecord | None = None
    record_flaw: str | None = None
    export: Export | None = None  # It may be of an earlier graft.

    @property
    def size(self) -> int:
        """With its export."""
        return (self.manifest.size if self.manifest else 0) + (self.export.manifest.size if self.export else 0)

    @property
    def own_export(self) -> Export | None:
        """Whole, and of this very graft."""
        is_its = self.export and self.manifest and self.export.manifest.graft == content_key(self.manifest)
        return self.export if self.export and is_its and self.export.is_whole else None

    @property
    def made_from(self) -> str | None:
        return self.manifest.inputs["checkpoint"].fingerprint if self.manifest else None


@dataclass(frozen=True)
class Facts:
    fingerprint: str
    why_incomplete: str | None = None
    unreadable: str | None = None
    saved: frozenset[str] = frozenset()  # The trainer's files that no clean-up has dealt with.
    has_newer_weights: bool = False  # Some of those hold weights, and were written after the graft.
    graft: GraftFacts = GraftFacts()
    deleting: tuple[str, ...] = ()  # What an interrupted deletion of its own files had listed, and did not reach.
    pruning: tuple[str, ...] = ()  # The same of its graft and its record.
    cleaned: frozenset[str] = frozenset()  # The fingerprints of what was cleaned up under this name.
    pruned: frozenset[str] = frozenset()  # And of the checkpoints whose grafts were pruned.
    failures: Mapping[str, str] = field(default_factory=dict)  # Each permanent error's message, by its key.
    was_cleaned_in_place: bool = False  # Before `merge --out`, so that its undo record is in its own folder.
    had_graft: bool = False  # Its graft is not there, and a mark or an undo record shows that it once was.
    scores: Scores | None = None


def read_facts(checkpoint: Checkpoint, markers: Markers) -> Facts:
    name, current = checkpoint.name, checkpoint.fingerprint()
    graft, cleaned = read_graft(checkpoint.graft, name, markers), frozenset(markers.keys(name, "cleaned"))
    is_earned = earned_key(graft.made_from, graft.record is not None) in markers.keys(name, "earned")
    listed, beside = markers.keys(name, "deleting") if is_earned else (), checkpoint.graft.parent
    deleting = unfinished_deletion(listed, checkpoint.folder, checkpoint.contents)
    graft_files = beside.glob(f"{glob.escape(checkpoint.graft.name)}*/**/*") if markers.keys(name, "pruning") else ()
    pruning = [str(path.relative_to(beside)) for path in graft_files]
    inside = graft_inside(checkpoint.path)
    # Its weights were whole when they were grafted, and have not changed since.
    is_as_grafted = graft.made_from == current and all(each in checkpoint.contents for each in checkpoint.end_markers)
    saved = _saved(checkpoint, markers, graft, graft.made_from in cleaned and not is_as_grafted) - {*deleting}
    weights = saved & {*checkpoint.weight_files} if graft.manifest and not is_as_grafted else ()
    return Facts(
        fingerprint=current,
        why_incomplete=None if is_as_grafted else checkpoint.why_incomplete,
        saved=frozenset(saved),
        has_newer_weights=any(_postdates_graft(checkpoint, each) for each in weights),
        graft=graft,
        deleting=deleting,
        pruning=unfinished_deletion(markers.keys(name, "pruning"), beside, pruning),
        cleaned=cleaned,
        pruned=frozenset(markers.keys(name, "pruned")),
        failures={key: markers.text(name, "failed", key) for key in markers.keys(name, "failed")},
        was_cleaned_in_place=inside != checkpoint.graft and not graft.exists and _is_cleaned_beside(checkpoint, inside),
        had_graft=not graft.exists
        and bool((cleaned and markers.keys(name, "read-back")) or records_of(checkpoint.graft)),
        scores=read_scores(markers.root, name) if graft.manifest else None,
    )


def _is_cleaned_beside(checkpoint: Checkpoint, graft: Path) -> bool:
    return (graft / MANIFEST).is_file() and not is_intact(checkpoint.path)


def _saved(checkpoint: Checkpoint, markers: Markers, graft: GraftFacts, is_cleaned: bool) -> set[str]:
    """Once the weights that were read are gone, another file can look like the model: one that clean-up left."""
    own = {name for name, status in checkpoint.own_files.items() if stat.S_ISREG(status.st_mode)}
    gathered = {name for name in checkpoint.gathered_files if name in checkpoint.contents}

    def was_left(name: str) -> bool:
        size = checkpoint.contents[name].st_size
        if left_key(name, size) in markers.keys(checkpoint.name, "left"):
            return True
        if graft.record and graft.record.left.get(name) == size:
            return True
        return is_cleaned and name not in own and not _postdates_graft(checkpoint, name)  # Version 1 lists none.

    left = set(filter(was_left, gathered))
    return (own | gathered) - left - ({ADAPTER_CONFIG} if left else set())


def _postdates_graft(checkpoint: Checkpoint, name: str) -> bool:
    return checkpoint.contents[name].st_mtime_ns > (checkpoint.graft / MANIFEST).stat().st_mtime_ns


def manifest_key(graft: Path) -> str:
    """Tells this writing of the graft from any other."""
    return str((graft / MANIFEST).stat().st_mtime_ns)


def read_back_key(graft: Path, manifest: Manifest) -> str:
    return f"{manifest_key(graft)}-{content_key(manifest)}"


def read_graft(graft: Path, name: str, markers: Markers) -> GraftFacts:
    manifest = None
    record, record_flaw, edited, written, export = None, None, list[str](), 0, None
    try:
        if not (graft / MANIFEST).is_file():
            if graft.is_dir():
                open_weights(graft)
            return GraftFacts(graft.exists())
        manifest = _cached_manifest(graft, *_version(graft / MANIFEST))
        if manifest.kind not in ("graft", "export"):
            return GraftFacts(True, flaw=f"{graft}: holds a {manifest.kind}, not a graft.")
        record, record_flaw = _read_record(record_folder(graft, manifest))
        export = _scored(read_export(graft), markers.root, name)
        if manifest_key(graft) in markers.keys(name, "damaged"):
            raise RegraftError(f"{graft}: failed its read-back.")
        versions = (_version(graft / each) for each in (MANIFEST, *small_files(graft, manifest)))
        edited = _cached_edits(graft, *versions)
        check_sizes(graft, files := {each: found for each, found in manifest.files.items() if each not in edited})
        # The manifest is written last, so a newer file has been changed or copied since.
        written = (graft / MANIFEST).stat().st_mtime_ns
        newer = [(each, *_version(graft / each)) for each in files if (graft / each).stat().st_mtime_ns > written]
        flaw = _cached_flaw(graft, *newer) if newer else None
        is_read_back = read_back_key(graft, manifest) in markers.keys(name, "read-back")
    except LaterFormatError as error:
        return GraftFacts(True, refusal=str(error))
    except RegraftError as error:
        flaw, is_read_back = str(error), False
    except OSError as error:
        flaw, is_read_back = f"{graft}: cannot be read: {error.strerror}.", False
    return GraftFacts(True, manifest, flaw, tuple(edited), None, is_read_back, written, record, record_flaw, export)


def _scored(export: Export | None, root: Path, name: str) -> Export | None:
    if export is None:
        return None
    found = {kind: read_scores(root, scores_name(name, kind)) for kind in export.manifest.types}
    return replace(
        export, scores={kind: each for kind, each in found.items() if each and each.model == export.hash_of(kind)}
    )


def _read_record(folder: Path) -> tuple[UndoRecord | None, str | None]:
    if not folder.is_dir():
        return None, None
    try:
        record = (
            _cached_record(folder, *_version(folder / RECORD)) if (folder / RECORD).is_file() else read_record(folder)
        )
    except LaterFormatError:
        raise
    except RegraftError as error:
        return None, str(error)
    return record, str(damaged(folder, names)) if (names := wrong_sizes(folder, record.files)) else None


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=4096)
def _cached_manifest(graft: Path, *version: int) -> Manifest:
    return read_manifest(graft)


@lru_cache(maxsize=4096)
def _cached_record(folder: Path, *version: int) -> UndoRecord:
    return read_record(folder)


@lru_cache(maxsize=4096)
def _cached_edits(graft: Path, *versions: tuple[int, ...]) -> list[str]:
    return edited_files(graft, _cached_manifest(graft, *versions[0]))


@lru_cache(maxsize=4096)
def _cached_flaw(graft: Path, *versions: tuple[str | int, ...]) -> str | None:
    try:
        files = read_manifest(graft).files
        check_files(graft, {str(name): files[str(name)] for name, *_ in versions})
    except RegraftError as error:
        return str(error)
    return None

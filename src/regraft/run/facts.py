"""Reads what a checkpoint's folder, its marks and its record say. classify.py draws the conclusions.

For a checkpoint that is done, this opens only small files: the manifests, the record and the scores.
"""

import glob
import stat
from dataclasses import dataclass, replace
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
from regraft.run.listing import deletion_key, left_key, unfinished_deletion
from regraft.run.marks import Marks
from regraft.run.record import Entry, Record
from regraft.run.scores import Scores, content_key, read_scores
from regraft.run.variants import Variants, read_variants, scores_name


class GraftFailure(Entry):
    """The stored error of a graft that failed for good.

    The graft is not tried again until its checkpoint, inputs or settings change.
    """

    key_in_record = "graft"

    key: str = ""  # Starts with the checkpoint's fingerprint, and covers all inputs and settings.
    message: str = ""


@dataclass(frozen=True)
class GraftFacts:
    exists: bool = False
    manifest: Manifest | None = None
    flaw: str | None = None  # Why the graft is not whole. Without a manifest: why its weights cannot be read.
    edited: tuple[str, ...] = ()  # Its small files that the user has changed.
    refusal: str | None = None  # Set if a later release wrote the graft or its undo record.
    is_read_back: bool = False
    written_ns: int = 0
    undo_record: UndoRecord | None = None
    undo_flaw: str | None = None
    variants: Variants | None = None  # They may have been made from an earlier graft.
    scores: Scores | None = None  # They too may be of an earlier graft.

    @property
    def size(self) -> int:
        """The bytes of the graft and its variants."""
        return (self.manifest.size if self.manifest else 0) + (self.variants.manifest.size if self.variants else 0)

    @property
    def own_variants(self) -> Variants | None:
        """The graft's variants, such as GGUF files, if they are whole and were made from this very graft."""
        are_of_this_graft = (
            self.variants and self.manifest and self.variants.manifest.graft == content_key(self.manifest)
        )
        return self.variants if self.variants and are_of_this_graft and self.variants.is_whole else None

    @property
    def made_from(self) -> str | None:
        """The fingerprint of the checkpoint that was grafted."""
        return self.manifest.inputs["checkpoint"].fingerprint if self.manifest else None


@dataclass(frozen=True)
class Facts:
    fingerprint: str
    why_incomplete: str | None = None
    unreadable: str | None = None
    saved: frozenset[str] = frozenset()  # The trainer's files that no clean-up has dealt with.
    has_newer_weights: bool = False  # Some of the saved files hold weights, and were written after the graft.
    graft: GraftFacts = GraftFacts()
    deleting: tuple[str, ...] = ()  # The checkpoint's files that an interrupted deletion had listed, and did not reach.
    pruning: tuple[str, ...] = ()  # Such files of the graft and of its undo record.
    cleaned: frozenset[str] = frozenset()  # The fingerprints of what was cleaned up under this name.
    pruned: frozenset[str] = frozenset()  # The fingerprints of the checkpoints whose grafts were pruned.
    failure: GraftFailure | None = None
    was_cleaned_in_place: bool = False  # It was cleaned up before --out was used, so its undo record is in its folder.
    had_graft: bool = False  # Its graft is not there, and a mark or an undo record shows that it once was.


def read_facts(checkpoint: Checkpoint, marks: Marks, record: Record) -> Facts:
    name, current = checkpoint.name, checkpoint.fingerprint()
    graft, cleaned = read_graft(checkpoint.graft, name, marks), frozenset(marks.keys(name, "cleaned"))
    is_deleting = deletion_key(graft.made_from, graft.undo_record is not None) in marks.keys(name, "earned")
    listed, beside = marks.keys(name, "deleting") if is_deleting else (), checkpoint.graft.parent
    deleting = unfinished_deletion(listed, checkpoint.folder, checkpoint.contents)
    graft_files = beside.glob(f"{glob.escape(checkpoint.graft.name)}*/**/*") if marks.keys(name, "pruning") else ()
    pruning = [str(path.relative_to(beside)) for path in graft_files]
    inside = graft_inside(checkpoint.path)
    # Its weights were whole when they were grafted, and have not changed since.
    is_as_grafted = graft.made_from == current and all(
        marker in checkpoint.contents for marker in checkpoint.end_markers
    )
    saved = _saved(checkpoint, marks, graft, graft.made_from in cleaned and not is_as_grafted) - {*deleting}
    weights = saved & {*checkpoint.weight_files} if graft.manifest and not is_as_grafted else ()
    return Facts(
        fingerprint=current,
        why_incomplete=None if is_as_grafted else checkpoint.why_incomplete,
        saved=frozenset(saved),
        has_newer_weights=any(_postdates_graft(checkpoint, file) for file in weights),
        graft=graft,
        deleting=deleting,
        pruning=unfinished_deletion(marks.keys(name, "pruning"), beside, pruning),
        cleaned=cleaned,
        pruned=frozenset(marks.keys(name, "pruned")),
        failure=record.get(GraftFailure),
        was_cleaned_in_place=inside != checkpoint.graft and not graft.exists and _is_cleaned_beside(checkpoint, inside),
        had_graft=not graft.exists
        and bool((cleaned and marks.keys(name, "read-back")) or records_of(checkpoint.graft)),
    )


def _is_cleaned_beside(checkpoint: Checkpoint, graft: Path) -> bool:
    return (graft / MANIFEST).is_file() and not is_intact(checkpoint.path)


def _saved(checkpoint: Checkpoint, marks: Marks, graft: GraftFacts, is_cleaned: bool) -> set[str]:
    """Returns the names of the trainer's files that no clean-up has dealt with.

    Once the real weights are gone, a file that clean-up left can look like the model, so such files are left out.
    """
    own = {name for name, status in checkpoint.own_files.items() if stat.S_ISREG(status.st_mode)}
    gathered = {name for name in checkpoint.gathered_files if name in checkpoint.contents}

    def was_left(name: str) -> bool:
        size = checkpoint.contents[name].st_size
        if left_key(name, size) in marks.keys(checkpoint.name, "left"):
            return True
        if graft.undo_record and graft.undo_record.left.get(name) == size:
            return True
        return (
            is_cleaned and name not in own and not _postdates_graft(checkpoint, name)
        )  # The first release listed no files.

    left = set(filter(was_left, gathered))
    return (own | gathered) - left - ({ADAPTER_CONFIG} if left else set())


def _postdates_graft(checkpoint: Checkpoint, name: str) -> bool:
    return checkpoint.contents[name].st_mtime_ns > (checkpoint.graft / MANIFEST).stat().st_mtime_ns


def manifest_key(graft: Path) -> str:
    """Returns a key that changes whenever the graft is written again."""
    return str((graft / MANIFEST).stat().st_mtime_ns)


def read_back_key(graft: Path, manifest: Manifest) -> str:
    return f"{manifest_key(graft)}-{content_key(manifest)}"


def read_graft(graft: Path, name: str, marks: Marks) -> GraftFacts:
    """Reads a graft's folder, with its undo record, variants and scores.

    Damage is described in the result, and not raised.
    """
    manifest = None
    record, undo_flaw, edited, written, variants = None, None, list[str](), 0, None
    try:
        if not (graft / MANIFEST).is_file():
            if graft.is_dir():
                open_weights(graft)
            return GraftFacts(graft.exists())
        manifest = _cached_manifest(graft, *_version(graft / MANIFEST))
        if manifest.kind not in ("graft", "export"):
            return GraftFacts(True, flaw=f"{graft}: holds a {manifest.kind}, not a graft.")
        record, undo_flaw = _read_record(record_folder(graft, manifest))
        variants = _scored(read_variants(graft), marks.root, name)
        if manifest_key(graft) in marks.keys(name, "damaged"):
            raise RegraftError(f"{graft}: failed its read-back.")
        versions = (_version(graft / file) for file in (MANIFEST, *small_files(graft, manifest)))
        edited = _cached_edits(graft, *versions)
        check_sizes(graft, files := {file: found for file, found in manifest.files.items() if file not in edited})
        # The manifest is written last, so a newer file has been changed or copied since.
        written = (graft / MANIFEST).stat().st_mtime_ns
        newer = [(file, *_version(graft / file)) for file in files if (graft / file).stat().st_mtime_ns > written]
        flaw = _cached_flaw(graft, *newer) if newer else None
        is_read_back = read_back_key(graft, manifest) in marks.keys(name, "read-back")
    except LaterFormatError as error:
        return GraftFacts(True, refusal=str(error))
    except RegraftError as error:
        flaw, is_read_back = str(error), False
    except OSError as error:
        flaw, is_read_back = f"{graft}: cannot be read: {error.strerror}.", False
    scores = read_scores(marks.root, name) if manifest else None
    beside = record, undo_flaw, variants, scores
    return GraftFacts(True, manifest, flaw, tuple(edited), None, is_read_back, written, *beside)


def _scored(variants: Variants | None, root: Path, name: str) -> Variants | None:
    """Returns a graft's variants with their stored scores, except scores of files that have since changed."""
    if variants is None:
        return None
    stored = {kind: read_scores(root, scores_name(name, kind)) for kind in variants.manifest.types}
    current = {kind: scores for kind, scores in stored.items() if scores and scores.model == variants.hash_of(kind)}
    return replace(variants, scores=current)


def _read_record(folder: Path) -> tuple[UndoRecord | None, str | None]:
    """Returns the undo record in `folder`, and what is wrong with it."""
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
    """Returns a value that changes when the file does, as a key for the caches below."""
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

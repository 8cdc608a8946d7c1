"""The state of each checkpoint under ROOT. For one that is done, it opens no file but the manifest."""

from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import lru_cache
from pathlib import Path

from regraft.checkpoints.checkpoint import Checkpoint
from regraft.checkpoints.discovery import find_checkpoints
from regraft.checkpoints.model_files import GRAFT_FOLDER, fingerprint
from regraft.errors import RegraftError
from regraft.graft.manifest import MANIFEST, Manifest, read_manifest
from regraft.graft.verify import check_sizes, verify_output
from regraft.keys import fits
from regraft.root.journal import Journal
from regraft.root.scores import Scorecard, content_key, read_card
from regraft.root.wanted import Wanted
from regraft.weights.index import open_weights


class State(StrEnum):
    INCOMPLETE = "incomplete"  # The newest, and not yet whole.
    PENDING = "pending"  # Complete, with no graft that is done.
    FAILED = "failed"  # A lasting fault, with today's inputs.
    GRAFTED = "grafted"
    FINAL = "final"  # Grafted, and the source is cleaned up.
    LEGACY = "legacy"  # Only an output without a manifest is left.
    DAMAGED = "damaged"  # Neither a whole source nor a whole graft.
    PRUNED = "pruned"  # Retention removed the graft, or the source that never had one.


@dataclass(frozen=True)
class Entry:
    checkpoint: Checkpoint
    state: State
    detail: str = ""
    manifest: Manifest | None = None
    fingerprint: str = ""
    has_remnants: bool = False  # A deletion of its files was interrupted.
    card: Scorecard | None = None  # Of this very graft, with the gate's verdict.
    awaits_scores: bool = False

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def label(self) -> str:
        if self.card and self.card.gate_failures:
            return "gated"
        is_export = self.state is State.GRAFTED and self.manifest and self.manifest.kind == "export"
        return "exported" if is_export else self.state.value

    @property
    def graft(self) -> Path:
        return self.checkpoint.path / GRAFT_FOLDER


def survey(root: Path, wanted: Wanted | None) -> list[Entry]:
    """Oldest first. With nothing `wanted`, a graft counts whatever it was made with."""
    journal, checkpoints = Journal(root), find_checkpoints(root)
    last_step = max((checkpoint.step or 0 for checkpoint in checkpoints), default=0)
    entries = []
    for checkpoint in checkpoints:
        with suppress(FileNotFoundError):  # It was removed while we looked.
            entry = examine(checkpoint, journal, wanted)
            if entry.state is State.INCOMPLETE and checkpoint.step is not None and checkpoint.step < last_step:
                entry = replace(entry, state=State.DAMAGED)
            entries.append(entry)
    return entries


def cards_of(entries: list[Entry]) -> dict[str, Scorecard]:
    return {entry.name: entry.card for entry in entries if entry.card}


def examine(checkpoint: Checkpoint, journal: Journal, wanted: Wanted | None) -> Entry:
    entry = _examine_files(checkpoint, journal, wanted)
    if entry.manifest is None or entry.state not in (State.GRAFTED, State.FINAL):
        return entry
    card, exam = read_card(journal.root, entry.name), wanted.exam if wanted else None
    is_judged = card and card.judged_with and (exam is None or fits(exam, card.judged_with))
    if card and is_judged and card.model == content_key(entry.manifest):
        return replace(entry, card=card, detail="; ".join(card.gate_failures))
    return replace(entry, awaits_scores=bool(card or exam))


def _examine_files(checkpoint: Checkpoint, journal: Journal, wanted: Wanted | None) -> Entry:
    name, graft = checkpoint.name, checkpoint.path / GRAFT_FOLDER
    current = fingerprint(checkpoint.path)
    manifest, flaw = _read_graft(graft, journal.keys(name, "damaged"))
    made_from = manifest.inputs["checkpoint"].fingerprint if manifest else None
    cleaned = journal.time_ns(name, "cleaned")
    is_pruned = made_from in journal.keys(name, "pruned") or (not manifest and current in journal.keys(name, "pruned"))

    def entry(state: State, detail: str = "", has_remnants: bool = False) -> Entry:
        return Entry(checkpoint, state, detail, manifest, current, has_remnants)

    stale = wanted.difference(manifest) if manifest and wanted else None
    looks_done = manifest and made_from == current and not (flaw or stale or is_pruned)
    has_markers = all((checkpoint.path / marker).exists() for marker in checkpoint.end_markers)
    if looks_done and has_markers and not cleaned:
        return entry(State.GRAFTED)
    remnants = checkpoint.own_files.values()
    was_cleaned = bool(cleaned) and all(status.st_mtime_ns <= cleaned for status in remnants)
    # What an interrupted deletion left can look whole, in a layout that has no end marker.
    if not checkpoint.why_incomplete and not (was_cleaned and current not in journal.keys(name, "cleaned")):
        if looks_done:
            return entry(State.GRAFTED)
        if is_pruned and current in journal.keys(name, "pruned"):
            return entry(State.PRUNED, "its graft was pruned")
        is_exact = wanted is not None and all(record.fingerprint for record in wanted.inputs.values())
        for key in journal.keys(name, "failed"):
            if key.startswith(wanted.key(current).spellings if wanted and is_exact else current):
                return entry(State.FAILED, journal.text(name, "failed", key))
        if manifest and not (flaw or stale):
            return entry(State.PENDING, "it changed after its graft was made")
        return entry(State.PENDING, flaw or stale or ("its graft has no manifest" if graft.exists() else ""))

    if was_cleaned and (journal.keys(name, "pruned") or not graft.exists()):
        return entry(State.PRUNED, has_remnants=bool(remnants))
    if is_pruned and not remnants:
        return entry(State.PRUNED)
    if flaw:
        return entry(State.DAMAGED, f"{flaw} Its source is not whole either, so it cannot be made again.")
    if manifest and not (cleaned and not was_cleaned):
        return entry(State.FINAL, has_remnants=was_cleaned and bool(remnants))
    if not manifest and graft.is_dir():
        try:
            open_weights(graft)
        except RegraftError as error:
            return entry(State.DAMAGED, str(error))
        return entry(State.LEGACY, "its graft has no manifest, and its source is gone")
    return entry(State.INCOMPLETE, checkpoint.why_incomplete or "a deletion of its files was interrupted")


def manifest_key(graft: Path) -> str:
    """Tells this writing of the graft from any other."""
    return str((graft / MANIFEST).stat().st_mtime_ns)


def _read_graft(graft: Path, damaged_keys: set[str]) -> tuple[Manifest | None, str | None]:
    """The manifest, if it can be read, and what is wrong with the graft, if anything."""
    manifest = None
    try:
        if not (graft / MANIFEST).is_file():
            return None, None
        status = (graft / MANIFEST).stat()
        manifest = _cached_manifest(graft, status.st_ino, status.st_size, status.st_ctime_ns)
        if manifest.kind == "residual":
            return None, f"{graft}: holds a residual, not a graft."
        if manifest_key(graft) in damaged_keys:
            return manifest, f"{graft}: failed its read-back."
        check_sizes(graft, manifest)
        # The manifest is written last, so a newer file has been changed or copied since.
        newest = max((graft / name).stat().st_mtime_ns for name in manifest.files)
        if newest > status.st_mtime_ns:
            return manifest, _cached_flaw(graft, newest)
    except RegraftError as error:
        return manifest, str(error)
    except OSError as error:
        return manifest, f"{graft}: cannot be read: {error.strerror}."
    return manifest, None


@lru_cache(maxsize=4096)
def _cached_manifest(graft: Path, *version: int) -> Manifest:
    return read_manifest(graft)


@lru_cache(maxsize=4096)
def _cached_flaw(graft: Path, version: int) -> str | None:
    try:
        verify_output(graft)
    except RegraftError as error:
        return str(error)
    return None

"""The one place that deletes a checkpoint's files or a graft: only what it has listed, once that is earned."""

import logging
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from regraft.checkpoints.model_files import fingerprint, may_hold_weights
from regraft.errors import BusyError, PassingError, RegraftError, explaining_os_errors
from regraft.graft.manifest import MANIFEST
from regraft.graft.sources import Donors
from regraft.graft.undo.record import RECORD, record_folder
from regraft.retention.plan import plan_for
from regraft.retention.policy import Decision
from regraft.retention.settings import RetentionSettings
from regraft.retention.surroundings import deletable_files
from regraft.root.classify import State
from regraft.root.journal import Journal, lock_in
from regraft.root.listing import Listing, earned_key, left_key, listing_of, write_down
from regraft.root.resuming import is_known_finite, prove_finite
from regraft.root.survey import Entry, examine, survey
from regraft.root.wanted import Wanted
from regraft.storage import folders_of, owning, sync, tree_bytes
from regraft.wording import few, size_text

log = logging.getLogger(__name__)


@dataclass
class Cleaned:
    freed: dict[str, int] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    busy: list[str] = field(default_factory=list)


def clean(
    root: Path,
    wanted: Wanted | None,
    settings: RetentionSettings,
    donors: Donors | None = None,
    skip: Collection[str] = (),
) -> Cleaned:
    """Apply the policy. A checkpoint that fails its checks keeps its files, and stops no other."""
    result = Cleaned()
    with explaining_os_errors(root):
        plan = plan_for(root, survey(root, wanted), wanted, settings, skip)
        while plan.deletions and plan.successor and not is_known_finite(plan.successor.checkpoint, Journal(root)):
            prove_finite(plan.successor.checkpoint, Journal(root))
            plan = plan_for(root, survey(root, wanted), wanted, settings, skip)
    for planned, decision in plan.deletions:
        assert plan.successor
        path = planned.checkpoint.path
        try:
            with explaining_os_errors(path), lock_in(root, planned.name, path), owning(planned.graft):
                journal = Journal(root)
                entry = examine(planned.checkpoint.afresh(), journal, wanted)
                if _outline(entry) != _outline(planned):
                    raise BusyError(f"{path}: changed since the plan was made")
                deletion = _Deletion(entry, plan.successor, journal)
                result.freed[entry.name] = deletion.carry_out(decision, settings, donors)
            with suppress(OSError):
                path.rmdir()
        except BusyError:
            result.busy.append(planned.name)
        except RegraftError as error:
            log.error("%s keeps its weights: %s", planned.name, error)
            result.failures[planned.name] = str(error)
    return result


def _outline(entry: Entry) -> tuple[object, ...]:
    judged = entry.state, entry.remnants, entry.card, entry.awaits_scores
    return *judged, entry.fingerprint, entry.manifest, entry.facts.saved


@dataclass
class _Deletion:
    entry: Entry
    successor: Entry
    journal: Journal
    freed: int = 0

    def carry_out(self, decision: Decision, settings: RetentionSettings, donors: Donors | None) -> int:
        parts = []
        if decision.deletes_source:
            parts.append(self._delete_source(settings, donors, keeps_graft=not decision.deletes_graft))
        if decision.deletes_graft:
            parts.append(self._delete_graft())
        freed = max(self.freed, 0)  # Weights that another folder shares free less than their record takes.
        log.info("%s: deleted %s, and freed %s", self.entry.name, " and ".join(parts), size_text(freed))
        return freed

    def _delete_source(self, settings: RetentionSettings, donors: Donors | None, *, keeps_graft: bool) -> str:
        from regraft.retention import earning  # It imports numpy, which a mere plan does not need.

        entry, journal, checkpoint = self.entry, self.journal, self.entry.checkpoint
        names, keeps_weights = deletable_files(entry)
        listing = listing_of(checkpoint.path, names)
        if fingerprint(checkpoint.path) != entry.fingerprint:
            raise BusyError(f"{checkpoint.path}: changed since the plan was made")
        undo = record_folder(checkpoint.path, entry.manifest) if entry.manifest else None
        undo_before = tree_bytes(undo) if undo else 0

        def confirm() -> None:
            earning.check_successor(self.successor.checkpoint, journal)
            if listing_of(checkpoint.path, listing) != listing:
                raise PassingError(f"{checkpoint.path}: changed while its graft was checked. Is something writing it?")

        def make_room() -> None:
            confirm()
            self._unlink({name: listing.pop(name) for name in checkpoint.optimizer_files if name in listing})

        if entry.state is State.GRAFTED:
            way_back = settings if keeps_graft and not keeps_weights else settings.model_copy(update={"undo": "none"})
            earning.earn_source(entry, way_back, donors, journal, make_room)
        elif entry.state is State.FINAL:
            earning.earn_remnants(entry, donors, journal)
        confirm()
        others = sorted(checkpoint.contents.keys() - {*names})
        if keeps_weights:
            self._unlink(listing)
            log.info("%s: its weights stay, as they are behind a symlink or have a name of your own", entry.name)
            return "its optimizer state"
        if not entry.remnants:
            journal.mark(entry.name, "cleaned", entry.fingerprint)
            journal.forget(entry.name, "earned")
            left = [left_key(name, checkpoint.contents[name].st_size) for name in others if may_hold_weights(name)]
            journal.mark_all(entry.name, "left", left)
            write_down(journal, "deleting", checkpoint.path, listing)
            journal.mark(entry.name, "earned", earned_key(entry.facts.graft.made_from, bool(undo and undo.is_dir())))
        self._unlink(listing)
        journal.forget(entry.name, "earned", "deleting", "finite")
        if listed := few(others, 50):
            log.info("%s: left in place, as they were not read and are no training state: %s", entry.name, listed)
        if not (undo and undo.is_dir()):
            return "its own files"
        self.freed -= tree_bytes(undo) - undo_before
        return f"its own files, kept an undo record of {size_text(tree_bytes(undo))}"

    def _delete_graft(self) -> str:
        from regraft.retention import earning

        entry, folder, graft = self.entry, self.entry.checkpoint.path, self.entry.facts.graft
        earning.check_successor(self.successor.checkpoint, self.journal)
        if entry.state is State.PRUNED:
            listing = listing_of(folder, entry.facts.pruning)
        else:
            assert graft.manifest
            assert graft.made_from
            # The weights go first, so that it is no longer taken for whole, and the manifest last.
            unedited = sorted({*graft.manifest.files} - {*graft.edited}, key=lambda name: not may_hold_weights(name))
            undo = record_folder(folder, graft.manifest).name
            names = [f"{entry.graft.name}/{name}" for name in unedited]
            names += [f"{undo}/{name}" for name in (*graft.record.files, RECORD)] if graft.record else []
            listing = listing_of(folder, [*names, f"{entry.graft.name}/{MANIFEST}"])
            self.journal.mark(entry.name, "pruned", graft.made_from)
            write_down(self.journal, "pruning", folder, listing)
        self._unlink(listing)
        self.journal.forget(entry.name, "pruning", "read-back")
        return "its graft and its undo record" if graft.record else "its graft"

    def _unlink(self, listing: Listing) -> None:
        folder = self.entry.checkpoint.path
        for name, key in listing.items():
            if listing_of(folder, [name]) == {name: key}:
                status = (folder / name).stat()
                (folder / name).unlink()
                self.freed += status.st_size * (status.st_nlink == 1)
        for subfolder in folders_of(folder, listing)[:-1]:
            with suppress(OSError):
                os.rmdir(subfolder)
        sync(folder)

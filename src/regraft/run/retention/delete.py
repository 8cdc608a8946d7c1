"""The one place that deletes a checkpoint's files or a graft: only what it has listed, once that is earned."""

import logging
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from regraft.checkpoints.layouts.model_files import may_hold_weights
from regraft.checkpoints.layouts.places import export_of
from regraft.core.errors import BusyError, RegraftError, TransientError, explaining_os_errors
from regraft.core.formatting import few, size_text
from regraft.core.storage import folders_of, owning, sync, tree_bytes
from regraft.graft.manifest import MANIFEST
from regraft.graft.sources import ResidualSource
from regraft.graft.undo.record import RECORD, record_folder
from regraft.run.classify import State
from regraft.run.listing import Listing, earned_key, left_key, listing_of, write_down
from regraft.run.markers import Markers, lock_in
from regraft.run.resuming import graft_read_every_value, is_known_finite, prove_finite
from regraft.run.retention.plan import CleanupPlan, plan_for
from regraft.run.retention.policy import Decision
from regraft.run.retention.settings import RetentionSettings
from regraft.run.retention.surroundings import deletable_files
from regraft.run.scan import CheckpointStatus, scan, scan_one
from regraft.run.spec import GraftSpec

log = logging.getLogger(__name__)


@dataclass
class Cleaned:
    freed: dict[str, int] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    busy: list[str] = field(default_factory=list)


def clean(root: Path, spec: GraftSpec | None, settings: RetentionSettings, spared: Collection[str] = ()) -> Cleaned:
    """Apply the policy. A checkpoint that fails its checks keeps its files, and stops no other."""
    result, plan = Cleaned(), _settled_plan(root, spec, settings, spared)
    for planned, decision in plan.deletions:
        try:
            result.freed[planned.name] = _carry_out(plan, planned, decision, spec, settings, None)
        except BusyError:
            result.busy.append(planned.name)
        except RegraftError as error:
            log.error("%s keeps its weights: %s", planned.name, error)
            result.failures[planned.name] = str(error)
    return result


def clean_one(
    root: Path, name: str, spec: GraftSpec | None, settings: RetentionSettings, residual_source: ResidualSource | None
) -> int | None:
    """The bytes freed. None if, planned again for all of ROOT as it is now, nothing of this checkpoint is to go."""
    plan = _settled_plan(root, spec, settings)
    for planned, decision in plan.deletions:
        if planned.name == name:
            return _carry_out(plan, planned, decision, spec, settings, residual_source)
    return None


def _settled_plan(
    root: Path, spec: GraftSpec | None, settings: RetentionSettings, spared: Collection[str] = ()
) -> CleanupPlan:
    """Plans the clean-up, after checking the checkpoints that stay for resuming for NaN."""
    with explaining_os_errors(root):
        while True:
            plan = plan_for(root, scan(root, spec), spec, settings, spared)
            markers, good = Markers(root), plan.last_good
            staying = [plan.successor, good if good and not graft_read_every_value(good) else None]
            unread = [each for each in staying if each and not is_known_finite(each.checkpoint, markers)]
            if not (plan.deletions and unread):
                return plan
            prove_finite(unread[0].checkpoint, markers)


def _carry_out(
    plan: CleanupPlan,
    planned: CheckpointStatus,
    decision: Decision,
    spec: GraftSpec | None,
    settings: RetentionSettings,
    residual_source: ResidualSource | None,
) -> int:
    assert plan.successor
    path, root = planned.checkpoint.path, planned.checkpoint.root
    with explaining_os_errors(path), lock_in(root, planned.name, path), owning(planned.graft):
        markers = Markers(root)
        status = scan_one(planned.checkpoint.reload(), markers, spec)
        if _outline(status) != _outline(planned):
            raise BusyError(f"{path}: changed since the plan was made")
        freed = _Deletion(status, plan.successor, plan.last_good, markers).carry_out(
            decision, settings, residual_source
        )
    for emptied in {path, root / planned.name}:
        with suppress(OSError):
            emptied.rmdir()
    return freed


def _outline(status: CheckpointStatus) -> tuple[object, ...]:
    judged = status.state, status.remnants, status.scores, status.awaits_scores
    return *judged, status.fingerprint, status.manifest, status.facts.saved


@dataclass
class _Deletion:
    status: CheckpointStatus
    successor: CheckpointStatus
    last_good: CheckpointStatus | None
    markers: Markers
    freed: int = 0

    def carry_out(self, decision: Decision, settings: RetentionSettings, residual_source: ResidualSource | None) -> int:
        parts = []
        if decision.deletes_source:
            parts.append(self._delete_source(settings, residual_source, keeps_graft=not decision.deletes_graft))
        if decision.deletes_graft:
            parts.append(self._delete_graft())
        freed = max(self.freed, 0)  # Weights that another folder shares free less than their record takes.
        log.info("%s: deleted %s, and freed %s", self.status.name, " and ".join(parts), size_text(freed))
        return freed

    def _delete_source(
        self, settings: RetentionSettings, residual_source: ResidualSource | None, *, keeps_graft: bool
    ) -> str:
        from regraft.run.retention import earning  # It imports numpy, which a mere plan does not need.

        status, markers, checkpoint = self.status, self.markers, self.status.checkpoint
        names, keeps_weights = deletable_files(status)
        listing = listing_of(checkpoint.folder, names)
        if checkpoint.fingerprint() != status.fingerprint:
            raise BusyError(f"{checkpoint.path}: changed since the plan was made")
        undo = record_folder(status.graft, status.manifest) if status.manifest else None
        undo_before = tree_bytes(undo) if undo else 0

        def confirm() -> None:
            earning.check_successor(self.successor.checkpoint, markers)
            if self.last_good and self.last_good is not self.successor:
                earning.check_last_good(self.last_good)
            if listing_of(checkpoint.folder, listing) != listing:
                raise TransientError(
                    f"{checkpoint.path}: changed while its graft was checked. Is something writing it?"
                )

        def make_room() -> None:
            confirm()
            self._unlink(
                checkpoint.folder, {name: listing.pop(name) for name in checkpoint.optimizer_files if name in listing}
            )

        if status.state is State.GRAFTED:
            way_back = settings if keeps_graft and not keeps_weights else settings.model_copy(update={"undo": "none"})
            earning.earn_source(status, way_back, residual_source, markers, make_room)
        elif status.state is State.FINAL:
            earning.earn_remnants(status, residual_source, markers)
        confirm()
        others = sorted(checkpoint.contents.keys() - {*names})
        if keeps_weights:
            self._unlink(checkpoint.folder, listing)
            log.info("%s: its weights stay, as they are behind a symlink or have a name of your own", status.name)
            return "its optimizer state"
        if not status.remnants:
            markers.mark(status.name, "cleaned", status.fingerprint)
            markers.forget(status.name, "earned")
            left = [left_key(name, checkpoint.contents[name].st_size) for name in others if may_hold_weights(name)]
            markers.mark_all(status.name, "left", left)
            write_down(markers, "deleting", status.name, listing)
            markers.mark(status.name, "earned", earned_key(status.facts.graft.made_from, bool(undo and undo.is_dir())))
        self._unlink(checkpoint.folder, listing)
        markers.forget(status.name, "earned", "deleting", "finite")
        if listed := few(others, 50):
            log.info("%s: left in place, as they were not read and are no training state: %s", status.name, listed)
        if not (undo and undo.is_dir()):
            return "its own files"
        self.freed -= tree_bytes(undo) - undo_before
        return f"its own files, kept an undo record of {size_text(tree_bytes(undo))}"

    def _delete_graft(self) -> str:
        from regraft.run.retention import earning

        status, folder, graft = self.status, self.status.graft.parent, self.status.facts.graft
        earning.check_successor(self.successor.checkpoint, self.markers)
        if status.state is State.PRUNED:
            listing = listing_of(folder, status.facts.pruning)
        else:
            assert graft.manifest
            assert graft.made_from
            # The weights go first, so that it is no longer taken for whole, and the manifest last.
            unedited = sorted({*graft.manifest.files} - {*graft.edited}, key=lambda name: not may_hold_weights(name))
            undo = record_folder(status.graft, graft.manifest).name
            names = [f"{status.graft.name}/{name}" for name in unedited]
            names += [f"{undo}/{name}" for name in (*graft.record.files, RECORD)] if graft.record else []
            names += [f"{export_of(status.graft).name}/{name}" for name in graft.export.files] if graft.export else []
            listing = listing_of(folder, [*names, f"{status.graft.name}/{MANIFEST}"])
            self.markers.mark(status.name, "pruned", graft.made_from)
            write_down(self.markers, "pruning", status.name, listing)
        self._unlink(folder, listing)
        self.markers.forget(status.name, "pruning", "read-back")
        return "its graft and its undo record" if graft.record else "its graft"

    def _unlink(self, folder: Path, listing: Listing) -> None:
        for name, key in listing.items():
            if listing_of(folder, [name]) == {name: key}:
                status = (folder / name).stat()
                (folder / name).unlink()
                self.freed += status.st_size * (status.st_nlink == 1)
        for subfolder in folders_of(folder, listing)[:-1]:
            with suppress(OSError):
                os.rmdir(subfolder)
        sync(folder)

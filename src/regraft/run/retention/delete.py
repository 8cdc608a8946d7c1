"""The one place that deletes a checkpoint's files or a graft. It lists them, runs the checks, and then deletes them."""

import logging
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from regraft.checkpoints.layouts.model_files import may_hold_weights
from regraft.checkpoints.layouts.places import variants_of
from regraft.core.errors import BusyError, RegraftError, TransientError, explaining_os_errors
from regraft.core.formatting import few, size_text
from regraft.core.storage import folders_of, owning, sync, tree_bytes
from regraft.graft.manifest import MANIFEST
from regraft.graft.sources import ResidualSource
from regraft.graft.undo.record import RECORD, record_folder
from regraft.run.classify import State
from regraft.run.keeping import Stages
from regraft.run.listing import Listing, deletion_key, left_key, listing_of, write_down
from regraft.run.locks import lock_in
from regraft.run.marks import Marks
from regraft.run.model import CheckpointModel
from regraft.run.resuming import graft_read_every_value, is_known_finite, prove_finite
from regraft.run.retention.facts import deletable_files
from regraft.run.retention.plan import CleanupPlan, plan_for
from regraft.run.retention.policy import Decision
from regraft.run.retention.settings import RetentionSettings
from regraft.run.scan import scan, scan_one
from regraft.run.spec import GraftSpec

log = logging.getLogger(__name__)


@dataclass
class Cleaned:
    freed: dict[str, int] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    busy: list[str] = field(default_factory=list)


def clean(
    root: Path, spec: GraftSpec | None, settings: RetentionSettings, stages: Stages, spared: Collection[str] = ()
) -> Cleaned:
    """Deletes what the retention policy allows in the whole run.

    A checkpoint that fails its checks keeps its files, and the others are still cleaned up.
    """
    result, plan = Cleaned(), _checked_plan(root, spec, settings, stages, spared)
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
    root: Path,
    name: str,
    spec: GraftSpec | None,
    settings: RetentionSettings,
    stages: Stages,
    residual_source: ResidualSource | None,
) -> int | None:
    """Plans the whole clean-up again, and carries out one checkpoint's part. Returns the bytes freed, or None."""
    plan = _checked_plan(root, spec, settings, stages)
    for planned, decision in plan.deletions:
        if planned.name == name:
            return _carry_out(plan, planned, decision, spec, settings, residual_source)
    return None


def _checked_plan(
    root: Path, spec: GraftSpec | None, settings: RetentionSettings, stages: Stages, spared: Collection[str] = ()
) -> CleanupPlan:
    """Plans the clean-up, after checking that uploads are still there and that resume checkpoints have no NaN."""
    with explaining_os_errors(root):
        stages.check_copies(root, settings)
        while True:
            plan = plan_for(root, scan(root, spec), spec, settings, stages, spared)
            marks, good = Marks(root), plan.last_good
            staying = [plan.newest_sound, good if good and not graft_read_every_value(good) else None]
            unread = [model for model in staying if model and not is_known_finite(model.checkpoint, marks)]
            if not (plan.deletions and unread):
                return plan
            prove_finite(unread[0].checkpoint, marks)


def _carry_out(
    plan: CleanupPlan,
    planned: CheckpointModel,
    decision: Decision,
    spec: GraftSpec | None,
    settings: RetentionSettings,
    residual_source: ResidualSource | None,
) -> int:
    assert plan.newest_sound
    path, root = planned.checkpoint.path, planned.checkpoint.root
    with explaining_os_errors(path), lock_in(root, planned.name, path), owning(planned.graft):
        marks = Marks(root)
        model = scan_one(planned.checkpoint.reload(), marks, spec)
        if _outline(model) != _outline(planned):
            raise BusyError(f"{path}: changed since the plan was made")
        freed = _Deletion(model, plan.newest_sound, plan.last_good, marks).carry_out(
            decision, settings, residual_source
        )
    for emptied in {path, root / planned.name}:
        with suppress(OSError):
            emptied.rmdir()
    return freed


def _outline(model: CheckpointModel) -> tuple[object, ...]:
    """Returns everything about a checkpoint that must not change between the plan and the deletion."""
    judged = model.state, model.remnants, model.scores, model.awaits_scores
    return *judged, model.fingerprint, model.manifest, model.facts.saved


@dataclass
class _Deletion:
    """The deletion of one checkpoint's files, its graft, or both. It runs under the checkpoint's lock."""

    model: CheckpointModel
    newest_sound: CheckpointModel
    last_good: CheckpointModel | None
    marks: Marks
    freed: int = 0

    def carry_out(self, decision: Decision, settings: RetentionSettings, residual_source: ResidualSource | None) -> int:
        parts = []
        if decision.deletes_source:
            parts.append(self._delete_source(settings, residual_source, keeps_graft=not decision.deletes_graft))
        if decision.deletes_graft:
            parts.append(self._delete_graft())
        freed = max(self.freed, 0)  # Weights that another folder shares free less than their record takes.
        log.info("%s: deleted %s, and freed %s", self.model.name, " and ".join(parts), size_text(freed))
        return freed

    def _delete_source(
        self, settings: RetentionSettings, residual_source: ResidualSource | None, *, keeps_graft: bool
    ) -> str:
        from regraft.run.retention import checks  # It imports numpy, which a mere plan does not need.

        model, marks, checkpoint = self.model, self.marks, self.model.checkpoint
        names, keeps_weights = deletable_files(model)
        listing = listing_of(checkpoint.folder, names)
        if checkpoint.fingerprint() != model.fingerprint:
            raise BusyError(f"{checkpoint.path}: changed since the plan was made")
        undo = record_folder(model.graft, model.manifest) if model.manifest else None
        undo_before = tree_bytes(undo) if undo else 0

        def confirm() -> None:
            checks.check_newest_sound(self.newest_sound.checkpoint, marks)
            if self.last_good and self.last_good is not self.newest_sound:
                checks.check_last_good(self.last_good)
            if listing_of(checkpoint.folder, listing) != listing:
                raise TransientError(
                    f"{checkpoint.path}: changed while its graft was checked. Is something writing it?"
                )

        def make_room() -> None:
            confirm()
            self._unlink(
                checkpoint.folder, {name: listing.pop(name) for name in checkpoint.optimizer_files if name in listing}
            )

        if model.state is State.GRAFTED:
            way_back = settings if keeps_graft and not keeps_weights else settings.model_copy(update={"undo": "none"})
            checks.check_before_deleting(model, way_back, residual_source, marks, make_room)
        elif model.state is State.FINAL:
            checks.check_before_finishing(model, residual_source, marks)
        confirm()
        others = sorted(checkpoint.contents.keys() - {*names})
        if keeps_weights:
            self._unlink(checkpoint.folder, listing)
            log.info("%s: its weights stay, as they are behind a symlink or have a name of your own", model.name)
            return "its optimizer state"
        if not model.remnants:
            marks.mark(model.name, "cleaned", model.fingerprint)
            marks.forget(model.name, "earned")
            left = [left_key(name, checkpoint.contents[name].st_size) for name in others if may_hold_weights(name)]
            marks.mark(model.name, "left", *left)
            write_down(marks, "deleting", model.name, listing)
            marks.mark(model.name, "earned", deletion_key(model.graft_facts.made_from, bool(undo and undo.is_dir())))
        self._unlink(checkpoint.folder, listing)
        marks.forget(model.name, "earned", "deleting", "finite")
        if listed := few(others, 50):
            log.info("%s: left in place, as they were not read and are no training state: %s", model.name, listed)
        if not (undo and undo.is_dir()):
            return "its own files"
        self.freed -= tree_bytes(undo) - undo_before
        return f"its own files, kept an undo record of {size_text(tree_bytes(undo))}"

    def _delete_graft(self) -> str:
        from regraft.run.retention import checks

        model, folder, graft = self.model, self.model.graft.parent, self.model.graft_facts
        checks.check_newest_sound(self.newest_sound.checkpoint, self.marks)
        if model.state is State.PRUNED:
            listing = listing_of(folder, model.facts.pruning)
        else:
            assert graft.manifest
            assert graft.made_from
            # The weights go first, so that it is no longer taken for whole, and the manifest last.
            unedited = sorted({*graft.manifest.files} - {*graft.edited}, key=lambda name: not may_hold_weights(name))
            undo = record_folder(model.graft, graft.manifest).name
            names = [f"{model.graft.name}/{name}" for name in unedited]
            names += [f"{undo}/{name}" for name in (*graft.undo_record.files, RECORD)] if graft.undo_record else []
            names += (
                [f"{variants_of(model.graft).name}/{name}" for name in graft.variants.files] if graft.variants else []
            )
            listing = listing_of(folder, [*names, f"{model.graft.name}/{MANIFEST}"])
            self.marks.mark(model.name, "pruned", graft.made_from)
            write_down(self.marks, "pruning", model.name, listing)
        self._unlink(folder, listing)
        self.marks.forget(model.name, "pruning", "read-back")
        return "its graft and its undo record" if graft.undo_record else "its graft"

    def _unlink(self, folder: Path, listing: Listing) -> None:
        """Deletes those listed files that are still as they were listed, and the subfolders that this empties."""
        for name, key in listing.items():
            if listing_of(folder, [name]) == {name: key}:
                status = (folder / name).stat()
                (folder / name).unlink()
                self.freed += status.st_size * (status.st_nlink == 1)
        for subfolder in folders_of(folder, listing)[:-1]:
            with suppress(OSError):
                os.rmdir(subfolder)
        sync(folder)

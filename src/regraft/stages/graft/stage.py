"""The stage that adds the residual to each checkpoint."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from regraft.checkpoints.layouts.model_files import ADAPTER_CONFIG
from regraft.checkpoints.layouts.registry import open_model
from regraft.checkpoints.weights.dtypes import SAVE_DTYPES
from regraft.core.errors import RegraftError, TransientError
from regraft.core.hardware.gpus import reset_idle_gpus
from regraft.core.process.pool import Progress
from regraft.core.storage import ASK_FOR_A_BUDGET, UNKNOWN_SPACE, hides_its_quota
from regraft.run.context import RunContext
from regraft.run.model import CheckpointModel
from regraft.run.stage import Action, Done, Slot, Snapshot, Stage, VanishedError, room_in
from regraft.run.staging import remove_stale_staging_files
from regraft.stages.graft import grafting
from regraft.stages.graft.verify import grafted

log = logging.getLogger(__name__)


class Graft(Stage):
    name = "graft"
    slot = "disk"
    unfinished = "is not grafted yet"
    failure_event = "graft.failed"
    changes_checkpoints = True
    runs_on_nodes = True

    def begin(self, context: RunContext) -> None:
        remove_stale_staging_files(context.root)
        context.remember_inputs()
        has_budget = context.retention and context.retention.disk_budget
        # In a run that trains, preflight has said it.
        if context.mode != "training" and not has_budget and hides_its_quota(context.root):
            log.warning("%s: %s. To be kept within it, %s", context.root, UNKNOWN_SPACE, ASK_FOR_A_BUDGET)

    def look(self, snapshot: Snapshot) -> dict[str, int]:
        """Returns the size of each graft that is to be made."""
        context, sizes = snapshot.context, {}
        count_in = cache(lambda folder: open_model(folder).value_count)
        for model in _wanted(snapshot) if snapshot.spec else ():
            with suppress(RegraftError, OSError):  # Grafting the checkpoint will report this error.
                folder = _same_size_as(model, context)
                count = count_in(folder) if folder else model.checkpoint.value_count
                sizes[model.name] = count * SAVE_DTYPES[context.graft.save_dtype].size
        return sizes

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        if snapshot.spec is None:
            return
        redo, stable = snapshot.context.redo, snapshot.context.merge.stable_seconds
        anyway, sizes, spec = replace(redo, done=False), self.found(snapshot), snapshot.spec.key("")
        for model in snapshot.vanished.values():  # The action fails, and so reports the checkpoint's loss.
            yield Action(self, model.name, model, (model.fingerprint, spec))
        may_get_more = snapshot.is_watching or (snapshot.context.mode == "scheduled" and snapshot.trainer_needs)
        if snapshot.context.merge.checkpoints == "last" and may_get_more:
            return
        for model in _wanted(snapshot):
            yield Action(
                self,
                model.name,
                model,
                (model.fingerprint, spec),
                lock=model.name,
                once=not anyway.wants(model),
                not_before=model.checkpoint.last_change + stable if stable else 0,
                writes=sizes.get(model.name, 0),
                spares=snapshot.trainer_needs,
            )

    def slots(self, context: RunContext) -> Sequence[Slot]:
        return (self.slot, "model") if context.graft.scale == "auto" else (self.slot,)

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done | None:
        model, source, pool = action.model, context.residual_source, context.pool
        assert isinstance(model, CheckpointModel)
        assert source
        if not (model.checkpoint.path.exists() or model.is_grafted_from_undo):
            raise VanishedError.of(model.name)
        if pool.beside_trainer.is_set() and (room := room_in(context, True)) < action.writes + action.spares:
            raise TransientError(f"{model.checkpoint.path}: {action.why_no_room(room)}. Free some space.")
        if reason := model.outdated or model.detail:
            log.info("%s needs a new graft: %s", model.name, reason)
        checkpoint, started = model.checkpoint.reload(), time.monotonic()
        search = context.scale_search(context) if context.scale_search else None
        call = partial(
            grafting.make_graft, checkpoint, source, context.graft, context.redo, bool(context.gate_key), search
        )
        if (manifest := pool.call(model.name, call, progress, nodes=context.nodes)) is None:
            return None
        seconds = time.monotonic() - started
        if context.merge.drop_caches:
            grafting.drop_caches(checkpoint, source)
        if context.merge.gpu_reset and not pool.beside_trainer.is_set():
            reset_idle_gpus()
        # What replaces a final graft has been read back already.
        done = grafted(model, manifest) if model.is_grafted_from_undo else Done()
        outcome = "grafted and verified" if model.is_grafted_from_undo else "grafted"
        return replace(done, line=f"{model.name} is {outcome}, in {seconds:.1f} s", graft_seconds=seconds)


def _wanted(snapshot: Snapshot) -> list[CheckpointModel]:
    """Returns the checkpoints that are to be grafted, for the first time or again."""
    context, models = snapshot.context, snapshot.checkpoints.values()
    return [model for model in models if context.redo.wants(model) and not context.leaves_ungrafted(model)]


def _same_size_as(model: CheckpointModel, context: RunContext) -> Path | None:
    """Returns the folder of a model with as many parameters as the graft will have.

    That is needed for an adapter or a cleaned-up checkpoint. Returns None if the checkpoint's own weights can be
    counted.
    """
    source = context.residual_source
    if source and ADAPTER_CONFIG in model.checkpoint.contents and (whole := source.residual or source.base):
        return whole.folder
    return model.graft if model.is_grafted_from_undo else None

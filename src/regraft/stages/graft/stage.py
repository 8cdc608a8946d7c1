"""Adds the residual to a checkpoint."""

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
from regraft.run.scan import CheckpointStatus
from regraft.run.stage import Action, Done, Slot, Snapshot, Stage, vanished
from regraft.run.staging import remove_stale_staging_files
from regraft.stages.graft import grafting
from regraft.stages.graft.verify import grafted
from regraft.tasks.scheduler.scanning import room_in
from regraft.tasks.scheduler.schedule import why_no_room

log = logging.getLogger(__name__)


class Graft(Stage):
    name = "graft"
    slot = "disk"
    unfinished = "is not grafted yet"
    failure_event = "graft.failed"
    runs_on_nodes = True

    def begin(self, context: RunContext) -> None:
        remove_stale_staging_files(context.root)
        context.remember_inputs()
        has_budget = context.retention and context.retention.disk_budget
        # In a run that trains, preflight has said it.
        if context.mode != "training" and not has_budget and hides_its_quota(context.root):
            log.warning("%s: %s. To be kept within it, %s", context.root, UNKNOWN_SPACE, ASK_FOR_A_BUDGET)

    def look(self, snapshot: Snapshot) -> dict[str, int]:
        """Each graft's size."""
        context, sizes = snapshot.context, {}
        count_in = cache(lambda folder: open_model(folder).value_count)
        for status in filter(context.redo.wants, snapshot.checkpoints.values() if snapshot.spec else ()):
            with suppress(RegraftError, OSError):  # The graft itself says what is wrong.
                folder = _same_size_as(status, context)
                count = count_in(folder) if folder else status.checkpoint.value_count
                sizes[status.name] = count * SAVE_DTYPES[context.graft.save_dtype].size
        return sizes

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        if snapshot.spec is None:
            return
        redo, stable = snapshot.context.redo, snapshot.context.merge.stable_seconds
        anyway, sizes, spec = replace(redo, done=False), self.found(snapshot), snapshot.spec.key("")
        for status in snapshot.vanished.values():  # So that its loss is reported as any failure is.
            yield Action(self, status.name, status, (status.fingerprint, spec))
        for status in filter(redo.wants, snapshot.checkpoints.values()):
            yield Action(
                self,
                status.name,
                status,
                (status.fingerprint, spec),
                lock=status.name,
                once=not anyway.wants(status),
                not_before=status.checkpoint.last_change + stable if stable else 0,
                writes=sizes.get(status.name, 0),
                spares=snapshot.trainer_needs,
            )

    def slots(self, context: RunContext) -> Sequence[Slot]:
        return (self.slot, "model") if context.graft.scale == "auto" else (self.slot,)

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done | None:
        status, source, pool = action.status, context.residual_source, context.pool
        assert status
        assert source
        if not (status.checkpoint.path.exists() or grafting.has_no_source(status)):
            raise vanished(status)
        if pool.beside_trainer.is_set() and (room := room_in(context, True)) < action.writes + action.spares:
            raise TransientError(f"{status.checkpoint.path}: {why_no_room(action, room)}. Free some space.")
        if reason := status.outdated or status.detail:
            log.info("%s is grafted again: %s", status.name, reason)
        checkpoint, started = status.checkpoint.reload(), time.monotonic()
        call = partial(grafting.make_graft, checkpoint, source, context.graft, context.redo, context.evaluator)
        if (manifest := pool.call(status.name, call, progress, nodes=context.nodes)) is None:
            return None
        seconds = time.monotonic() - started
        if context.merge.drop_caches:
            grafting.drop_caches(checkpoint, source)
        if context.merge.gpu_reset and not pool.beside_trainer.is_set():
            reset_idle_gpus()
        # What replaces a final graft has been read back already.
        done = grafted(status, manifest) if grafting.has_no_source(status) else Done()
        return replace(done, line=f"{status.name} is grafted, in {seconds:.1f} s", graft_seconds=seconds)


def _same_size_as(status: CheckpointStatus, context: RunContext) -> Path | None:
    """A model with as many values as its graft, if the checkpoint itself is none."""
    source = context.residual_source
    if source and ADAPTER_CONFIG in status.checkpoint.contents and (whole := source.residual or source.base):
        return whole.folder
    return status.graft if grafting.has_no_source(status) else None

"""Decides the micro-batch, gradient accumulation and gradient checkpointing that a training run starts with."""

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.run.marks import Marks
from regraft.run.resuming import resume_in
from regraft.train.checks import predictions
from regraft.train.estimates.tuning import tune
from regraft.train.estimates.workload import ModelSize, Workload
from regraft.train.launch.backends.base import Backend
from regraft.train.launch.job import Batch
from regraft.train.launch.placement import Placement
from regraft.train.launch.session import remembered_batch


def starting_batch(
    backend: Backend, placement: Placement, model: ModelSize | None, restart: bool
) -> tuple[Batch, str | None]:
    """Returns the micro-batch and accumulation to start training with, and why, if they are not simply the config's."""
    batch, why = _remembered_or_tuned(backend, placement, model, restart)
    root = backend.job.root
    resume = None if restart else resume_in(Marks(root), find_checkpoints(root))
    sequences = backend.sequences_a_step(placement, resume) if not backend.why_batch_is_fixed else None
    if not sequences or sequences == batch.sequences:
        return batch, why
    return batch.resized(sequences), f"this keeps the global batch at {sequences * placement.world_size} sequences"


def _remembered_or_tuned(
    backend: Backend, placement: Placement, model: ModelSize | None, restart: bool
) -> tuple[Batch, str | None]:
    job, remembered = backend.job, None if restart else remembered_batch(backend)
    if remembered and (remembered != backend.batch or (job.train.auto_tune and find_checkpoints(job.root))):
        return remembered, "as this run last had it"
    if not job.train.auto_tune:
        return backend.batch, None
    room = predictions.device_room(placement)
    if backend.why_batch_is_fixed or room is None or model is None or not model.layers:
        return (
            backend.batch,
            f"not tuned, because {backend.why_batch_is_fixed or 'the GPUs or the model cannot be measured here'}",
        )
    _, batch, why = tuned(predictions.workload_of(job, placement, model, backend.batch), backend.batch, room)
    return batch, why


def tuned(workload: Workload, batch: Batch, room: int) -> tuple[Workload, Batch, str]:
    """Picks the largest micro-batch that is predicted to fit in `room` bytes, with as many sequences a step as `batch`.

    Returns the workload and the batch with that micro-batch, and a sentence that explains the choice.
    """
    workload, why = tune(workload, batch.sequences, room)
    return workload, Batch(workload.micro_batch, batch.sequences // workload.micro_batch, workload.checkpointing), why

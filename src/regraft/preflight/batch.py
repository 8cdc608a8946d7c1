"""The batch settings that a run starts with."""

from regraft.estimates.tuning import tune
from regraft.estimates.workload import ModelSize
from regraft.launch.job import Batch, Job
from regraft.launch.placement import Placement
from regraft.launch.session import remembered_batch
from regraft.layouts.discovery import find_checkpoints
from regraft.preflight import predictions


def starting_batch(job: Job, placement: Placement, model: ModelSize | None, restart: bool) -> tuple[Batch, str | None]:
    """With the reason, unless it is simply as configured."""
    remembered = None if restart else remembered_batch(job)
    if remembered and (remembered != job.batch or (job.train.auto_tune and find_checkpoints(job.root))):
        return remembered, "as this run last had it"
    if not job.train.auto_tune:
        return job.batch, None
    room = predictions.device_room(placement)
    if job.why_batch_is_fixed or room is None or model is None or not model.layers:
        return (
            job.batch,
            f"not tuned, because {job.why_batch_is_fixed or 'the GPUs or the model cannot be measured here'}",
        )
    sequences = job.batch.micro * job.batch.accumulation
    tuned, why = tune(predictions.workload_of(job, placement, model, job.batch), sequences, room)
    return Batch(tuned.micro_batch, sequences // tuned.micro_batch, tuned.checkpointing), why

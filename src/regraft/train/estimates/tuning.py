"""Picks the micro-batch and gradient checkpointing that suit the GPU's memory. The global batch never changes."""

from dataclasses import replace

from regraft.core.formatting import size_text
from regraft.train.estimates.memory import predict_memory
from regraft.train.estimates.workload import Workload

_HEADROOM = 0.85


def fits(workload: Workload, room: int) -> bool:
    """True if the memory that training is predicted to need is at most 85% of `room` bytes."""
    return _needed(workload) <= _HEADROOM * room


def _needed(workload: Workload) -> int:
    memory = predict_memory(workload)
    return memory.gpu if workload.on_gpu else memory.host


def tune(workload: Workload, sequences: int, room: int) -> tuple[Workload, str]:
    """Returns the workload with the largest micro-batch that fits in `room` bytes, and a sentence that explains why.

    `sequences` is how many sequences one process trains on in a step.
    """
    sizes = [size for size in range(sequences, 0, -1) if sequences % size == 0]
    # Checkpointing costs a third more compute, so it is the last resort.
    for checkpointing in (False, True):
        for size in sizes:
            candidate = replace(workload, micro_batch=size, accumulates=size < sequences, checkpointing=checkpointing)
            if fits(candidate, room):
                needed = _needed(candidate)
                why = "nothing fits without checkpointing; with it, this is" if checkpointing else "this is"
                return candidate, (
                    f"{why} the largest micro-batch that divides {sequences} and whose predicted "
                    f"{size_text(needed)} fit in {_HEADROOM:.0%} of {size_text(room)}"
                )
    return candidate, f"nothing is predicted to fit in {_HEADROOM:.0%} of {size_text(room)}, so this is the smallest"

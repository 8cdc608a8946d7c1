"""Predicts the size of a checkpoint, and how many checkpoints and grafts a run keeps on the disk at once."""

from dataclasses import dataclass

from regraft.train.estimates.workload import Workload

_SMALL_FILES = 100_000
_UNKNOWN_SAVES = 2


def checkpoint_bytes(workload: Workload) -> int:
    model = workload.model
    weights = model.parameters * workload.weight_bytes
    # The weights are saved twice: with the tied head as a copy, and again in model_states.pt.
    if workload.zero_stage in (1, 2):
        weights = 2 * weights + model.tied_parameters * workload.weight_bytes
    elif workload.zero_stage == 3 and not workload.gathers_weights:
        weights = 0
    elif workload.adapter:
        weights = workload.trained * workload.trained_bytes
    return weights + workload.optimizer_bytes + model.side_file_bytes + _SMALL_FILES


@dataclass(frozen=True)
class Held:
    """How many checkpoints, grafts and undo records are on the disk at one time."""

    checkpoints: int
    grafts: int
    undo_records: int

    def size(self, checkpoint: int, graft: int, undo_record: int) -> int:
        return self.checkpoints * checkpoint + self.grafts * graft + self.undo_records * undo_record


def most_held(saves: int | None, kept_checkpoints: int | None, kept_grafts: int | None, grafts: bool) -> Held:
    """Returns the largest numbers of checkpoints, grafts and undo records that a run has on the disk at once.

    `saves` is how many checkpoints the run writes, if that is known. `kept_checkpoints` and `kept_grafts` are the
    retention limits, and None keeps all. An old checkpoint is deleted only when a newer one is complete, so for a while
    there is one more than the limit.
    """

    def peak(kept: int | None) -> int:
        return min(saves or kept + 1, kept + 1) if kept else saves or _UNKNOWN_SAVES

    grafted = peak(kept_grafts) if grafts else 0
    # An undo record is written before its checkpoint is deleted, so only the kept checkpoints have none.
    return Held(peak(kept_checkpoints), grafted, max(grafted - kept_checkpoints, 0) if kept_checkpoints else 0)

"""A folder that `save_pretrained` wrote, with no training state and no end marker."""

import time
from pathlib import Path

from regraft.checkpoints.checkpoint import Checkpoint
from regraft.checkpoints.model_files import CONFIG, is_model_file
from regraft.checkpoints.trainer import is_training_file

QUIET_SECONDS = 60


class PlainCheckpoint(Checkpoint):
    """`may_be_growing`: it is the run's newest, so it may be the first files of a save that is still going on."""

    end_markers = (CONFIG,)

    def __init__(self, path: Path, step: int | None, may_be_growing: bool) -> None:
        super().__init__(path, step)
        self._may_be_growing = may_be_growing

    def _check_complete(self) -> str | None:
        if not self.value_count:
            return "its weights are empty"
        if not (self.path / CONFIG).exists():
            return f"it has no {CONFIG}"
        if self._may_be_growing and time.time() - self.last_change < QUIET_SECONDS:
            return f"it has no trainer_state.json, and its files changed in the last {QUIET_SECONDS} s"
        return None

    def _check_resumable(self) -> str | None:
        return "it holds no training state"

    def _owns(self, name: str) -> bool:
        return is_model_file(name) or is_training_file(name)

"""Reads a checkpoint that is only weights, as `save_pretrained` writes it, with no file that marks it complete."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from regraft.checkpoints.layouts.checkpoint import Checkpoint

QUIET_SECONDS = 60


class PlainCheckpoint(Checkpoint):
    """A checkpoint folder that has only a model's weights, and no optimizer or other training state.

    `may_be_growing` is true for a run's newest folder, which may hold the first files of a save that is still going on.
    """

    def __init__(self, path: Path, step: int | None, may_be_growing: bool = False) -> None:
        super().__init__(path, step)
        self._may_be_growing = may_be_growing

    @classmethod
    def detect(cls, folder: Path) -> bool:
        return True

    @classmethod
    def in_order(cls, steps: Mapping[Path, int | None]) -> list[Self]:
        newest = next(reversed(list(steps)))
        return [cls(path, step, path == newest and step is not None) for path, step in steps.items()]

    def _check_complete(self) -> str | None:
        if problem := self._check_weights():
            return problem
        if self._may_be_growing and time.time() - self.last_change < QUIET_SECONDS:
            return f"it has no trainer_state.json, and its files changed in the last {QUIET_SECONDS} s"
        return None

    def _check_resumable(self) -> str | None:
        return "it holds no training state"

"""Reads the checkpoint folders that the accelerate library's `save_state` writes.

No file marks such a checkpoint as complete, but each rank saves its random state last.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from regraft.checkpoints.layouts.checkpoint import Checkpoint

FIRST_RANDOM_STATE = "random_states_0.pkl"
_RANDOM_STATE = re.compile(r"random_states_(\d+)\.pkl")


class AcceleratorCheckpoint(Checkpoint):
    """A checkpoint that the accelerate library's `save_state` wrote.

    Nothing in the folder says how many ranks there are, so it must have as many ranks as the `previous` checkpoint.
    """

    end_markers = (FIRST_RANDOM_STATE,)

    def __init__(self, path: Path, step: int | None, previous: Path | None = None) -> None:
        super().__init__(path, step)
        self._previous = previous

    @classmethod
    def detect(cls, folder: Path) -> bool:
        return (folder / FIRST_RANDOM_STATE).exists()

    @classmethod
    def in_order(cls, steps: Mapping[Path, int | None]) -> list[Self]:
        return [cls(path, step, before) for (path, step), before in zip(steps.items(), [None, *steps], strict=False)]

    def _check_complete(self) -> str | None:
        return self._check_torch_files(FIRST_RANDOM_STATE) or self._check_weights()

    def _check_resumable(self) -> str | None:
        names = [*self.contents, *(path.name for path in (self._previous or self.path).glob("random_states_*"))]
        last_rank = max((int(found[1]) for found in map(_RANDOM_STATE.fullmatch, names) if found), default=0)
        others = [name for name in self.own_files if name.startswith(("scheduler", "optimizer", "model_"))]
        return self._check_optimizer("optimizer.bin") or self._check_torch_files(
            *(name for name in others if name.endswith(".bin")),
            *(f"random_states_{rank}.pkl" for rank in range(last_rank + 1)),
        )

"""Reads torchtune's checkpoint folders, `epoch_N`: weights in transformers' format, and the base model's config.

A LoRA recipe saves merged weights beside the adapter. The graft reads only the merged weights, so the adapter is not
added twice, and clean-up leaves the adapter.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.model_files import CONFIG, weight_files
from regraft.checkpoints.weights.pickles import is_whole_torch_file
from regraft.checkpoints.weights.tensors import SourceFile
from regraft.core.storage import read_json

_STATE = "recipe_state.pt"
_SHARED_STATE = f"recipe_state/{_STATE}"  # This file is in ROOT. Every save but the last writes over it.
_NAME = re.compile(r"(epoch|step)_[0-9]+")


class TorchtuneCheckpoint(Checkpoint):
    end_markers = (CONFIG,)

    def __init__(self, path: Path, step: int | None, following: Path | None = None) -> None:
        super().__init__(path, step)
        self._following = following

    @classmethod
    def detect(cls, folder: Path) -> bool:
        signs = (_STATE, "adapter_model.pt", f"../{_SHARED_STATE}", "../torchtune_config.yaml")
        return _NAME.fullmatch(folder.name) is not None and any((folder / sign).exists() for sign in signs)

    @classmethod
    def in_order(cls, steps: Mapping[Path, int | None]) -> list[Self]:
        return [cls(path, step, after) for (path, step), after in zip(steps.items(), [*steps, None][1:], strict=True)]

    @property
    def optimizer_files(self) -> list[str]:
        return [_STATE] if _STATE in self.contents else []

    @property
    def written_ns(self) -> int:
        """The time at which the checkpoint's weight files were last written, in nanoseconds.

        The config and tokenizer files do not count, because torchtune copies them from the base model together with
        their old modification times.
        """
        return max((self.contents[name].st_mtime_ns for name in self.weight_files), default=0)

    def _check_complete(self) -> str | None:
        if CONFIG not in self.contents:
            return f"it has no {CONFIG}, which torchtune copies after the weights"
        read_json(self.path / CONFIG)
        return self._check_weights()

    def _check_resumable(self) -> str | None:
        shared = self.path.parent / _SHARED_STATE
        if _STATE in self.contents or not shared.is_file():
            return self._check_torch_files(_STATE)
        later = [self._following / name for name in weight_files(self._following)] if self._following else []
        written = shared.stat().st_mtime_ns
        if written < self.written_ns or any(path.stat().st_mtime_ns <= written for path in later):
            return f"{_SHARED_STATE} is of another epoch"
        return None if is_whole_torch_file(SourceFile(shared)) else f"{_SHARED_STATE} is not whole"

    def _owns(self, name: str) -> bool:
        return name == _STATE or super()._owns(name)

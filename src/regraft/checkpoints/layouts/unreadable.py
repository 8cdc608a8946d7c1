"""Stands in for a checkpoint whose folder cannot be read."""

import os
from functools import cached_property
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint


class UnreadableCheckpoint(Checkpoint):
    """Stands in for a checkpoint whose folder cannot be read, and keeps that checkpoint's place in the run's order.

    It reports no files, so that the checkpoint is neither grafted nor deleted.
    """

    @classmethod
    def detect(cls, folder: Path) -> bool:
        return False

    @classmethod
    def fingerprint_of(cls, folder: Path) -> str:
        return ""

    @cached_property
    def contents(self) -> dict[str, os.stat_result]:
        return {}

    @cached_property
    def gathered_files(self) -> list[str]:
        return []

    def _check_complete(self) -> str | None:
        return "it cannot be read"

    _check_resumable = _check_complete

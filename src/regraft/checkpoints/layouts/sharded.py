"""Reads the checkpoints that a training loop writes with DeepSpeed's `save_checkpoint` or torch's `dcp.save`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.weights import dcp, zero


class ZeroCheckpoint(Checkpoint):
    """A checkpoint that DeepSpeed's ZeRO wrote, as one shard for each rank.

    DeepSpeed puts the shards in a folder that it calls a tag, and writes that folder's name into the file `latest`. The
    checkpoint is either the folder that holds `latest` and one tag, or one of several tags in the run's folder.
    """

    @classmethod
    def detect(cls, folder: Path) -> bool:
        return zero.shard_folder(folder) is not None

    @property
    def pointers(self) -> dict[str, str]:
        return {zero.LATEST: self.name} if zero.shard_folder(self.path) == self.path else {}

    def _check_complete(self) -> str | None:
        if zero.shard_folder(self.path) is None:
            return f"it has no {zero.LATEST} that names its shards, which DeepSpeed writes last"
        return self._check_weights()

    def _check_resumable(self) -> str | None:
        if zero.shard_folder(self.path) == self.path and zero.shard_folder(self.path.parent) != self.path:
            return f"the run's {zero.LATEST} does not name it"
        return self._check_optimizer("optimizer.pt")


class DistributedCheckpoint(Checkpoint):
    """A checkpoint that torch's `dcp.save` wrote. It is complete once it has `.metadata`, which torch writes last."""

    @classmethod
    def detect(cls, folder: Path) -> bool:
        return dcp.metadata_folder(folder) is not None

    def _check_complete(self) -> str | None:
        return self._check_weights()

    def _check_resumable(self) -> str | None:
        folder = dcp.metadata_folder(self.path)
        if folder and any("optim" in key for key in _keys(dcp.read_dcp(folder))):
            return None
        return self._check_optimizer("optimizer.pt")


def _keys(section: dict[Any, Any]) -> Iterator[str]:
    for key, value in section.items():
        yield str(key)
        yield from _keys(value) if isinstance(value, dict) else ()

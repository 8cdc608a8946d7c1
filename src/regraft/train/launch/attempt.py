"""Describes an attempt, which is one start of the trainer's process. Each retry or resume is a new attempt."""

from dataclasses import dataclass
from pathlib import Path

from regraft.train.launch.job import Batch, Job
from regraft.train.launch.placement import Placement

DEFAULT_PORT = 29500


@dataclass(frozen=True)
class Attempt:
    """Everything that decides how the trainer is started this one time: its devices, batch and resume checkpoint."""

    job: Job
    placement: Placement
    batch: Batch
    resume: str | None
    port: int
    cores: int
    base: str  # The base model's local folder. In a dry run it may be a hub id.
    template_from: str | None
    job_id: str  # The same on all nodes, and for all attempts of one command.
    run_id: str  # The same for all attempts of the run. It is empty before the first attempt.

    @property
    def folder(self) -> Path:
        """The folder under ROOT for this node's generated launch files."""
        rank = self.job.train.node_rank
        return self.job.root / "launch" / (f"node-{rank}" if rank else "")

    @property
    def deepspeed_file(self) -> Path:
        return self.folder / "deepspeed.json"

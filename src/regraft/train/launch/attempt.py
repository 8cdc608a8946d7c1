"""All that decides one launch."""

from dataclasses import dataclass
from pathlib import Path

from regraft.train.launch.job import Batch, Job
from regraft.train.launch.placement import Placement

DEFAULT_PORT = 29500


@dataclass(frozen=True)
class Attempt:
    job: Job
    placement: Placement
    batch: Batch
    resume: str | None
    port: int
    cores: int
    base: str  # A local folder, except in a dry run.
    template_from: str | None
    job_id: str  # The same on all nodes, and for all attempts of one command.
    run_id: str  # The same for all attempts of the run. Empty before the first.

    @property
    def folder(self) -> Path:
        """Generated files are kept with the run."""
        rank = self.job.train.node_rank
        return self.job.root / "launch" / (f"node-{rank}" if rank else "")

    @property
    def deepspeed_file(self) -> Path:
        return self.folder / "deepspeed.json"

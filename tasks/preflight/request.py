"""The description of a run that preflight is to check."""

from dataclasses import dataclass, field
from pathlib import Path

from regraft.graft.settings import GraftSettings
from regraft.run.context import RunContext
from regraft.run.keeping import Stages
from regraft.run.retention.settings import RetentionSettings
from regraft.train.checks.settings import PreflightSettings
from regraft.train.launch.job import Job


@dataclass(frozen=True)
class PreflightRequest:
    """A run that is about to start. Unlike a RunContext, it can be sent to a child process."""

    job: Job
    settings: PreflightSettings
    graft: GraftSettings | None  # None if this run grafts nothing.
    retention: RetentionSettings | None
    restart: bool = False
    stages: Stages = field(default_factory=Stages)
    out: Path | None = None  # Where the grafts go, if not into the job's folder.

    @property
    def context(self) -> RunContext:
        """The context in which the stages are asked about this run."""
        root, graft = self.out or self.job.root, self.graft or GraftSettings()
        return RunContext(root, "training", self.job.model, graft, retention=self.retention, stages=self.stages)

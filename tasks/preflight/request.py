"""The description of a run that preflight is to check."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from regraft.core.hardware.gpus import Gpu
from regraft.graft.settings import GraftSettings
from regraft.inference.devices import idle, visible_gpus
from regraft.run.context import RunContext
from regraft.run.keeping import Stages
from regraft.run.retention.settings import RetentionSettings
from regraft.run.settings import MergeSettings
from regraft.train.checks.settings import PreflightSettings
from regraft.train.launch.job import Job
from regraft.train.launch.placement import Placement


@dataclass(frozen=True)
class PreflightRequest:
    """A run that is about to start. Unlike a RunContext, it can be sent to a child process."""

    job: Job
    settings: PreflightSettings
    graft: GraftSettings | None  # None if this run grafts nothing.
    retention: RetentionSettings | None
    restart: bool = False
    stages: Stages = field(default_factory=Stages)
    merge: MergeSettings = field(default_factory=MergeSettings)
    has_synthesized: bool = False
    trainers_gpus: frozenset[str] = frozenset()
    spare_gpus: tuple[Gpu, ...] | None = None

    @property
    def out(self) -> Path | None:
        """The folder that the grafts go to, if that is not the job's."""
        return Path(self.merge.out) if self.merge.out else None

    def placed(self, placement: Placement) -> "PreflightRequest":
        """Returns this request with the GPUs that the trainer takes on this machine, and those that it leaves."""
        taken = frozenset(gpu.uuid for gpu in placement.gpus)
        spare = tuple(idle(visible_gpus(), taken)) if placement.on_gpu else None
        return replace(self, trainers_gpus=taken, spare_gpus=spare)

    @property
    def context(self) -> RunContext:
        """The context in which the stages are asked about this run."""
        return RunContext(
            self.out or self.job.root,
            "training",
            self.job.model,
            self.graft or GraftSettings(),
            self.merge,
            self.retention,
            self.stages,
            trainers_gpus=self.trainers_gpus,
            spare_gpus=self.spare_gpus,
        )

"""What preflight is asked about."""

from dataclasses import dataclass, field
from pathlib import Path

from regraft.graft.settings import GraftSettings
from regraft.run.retention.settings import RetentionSettings
from regraft.stages.destinations.settings import PublishSettings
from regraft.stages.evaluate.suite import EvalSuite
from regraft.stages.export.settings import ExportSettings
from regraft.stages.synthesize.plan import Synthesis
from regraft.stages.tune.settings import TuneSettings
from regraft.train.checks.settings import PreflightSettings
from regraft.train.launch.job import Job


@dataclass(frozen=True)
class PreflightRequest:
    job: Job
    settings: PreflightSettings
    graft: GraftSettings | None  # None if this run grafts nothing.
    retention: RetentionSettings | None
    restart: bool = False
    suite: EvalSuite | None = None
    publish: PublishSettings = field(default_factory=PublishSettings)
    tune: TuneSettings | None = None
    synthesis: Synthesis | None = None  # What is yet to be written before training.
    out: Path | None = None  # Where the grafts go, if not into the job's folder.
    export: ExportSettings | None = None

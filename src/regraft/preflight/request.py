"""What preflight is asked about."""

from dataclasses import dataclass, field
from pathlib import Path

from regraft.evaluate.suite import EvalSuite
from regraft.export.settings import ExportSettings
from regraft.graft.settings import GraftSettings
from regraft.launch.job import Job
from regraft.preflight.settings import PreflightSettings
from regraft.publish.settings import PublishSettings
from regraft.retention.settings import RetentionSettings
from regraft.synthesize.plan import Synthesis
from regraft.tune.settings import TuneSettings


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

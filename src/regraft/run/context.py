"""What every stage of one flow run is given."""

import logging
import os
import subprocess
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from regraft.core.errors import TransientError, UsageError, explained, explaining_os_errors
from regraft.core.process.pool import Nodes, Pool
from regraft.graft.settings import GraftSettings, ModelSettings
from regraft.graft.sources import ResidualSource
from regraft.run.retention.settings import RetentionSettings
from regraft.run.run_file import write_merge_settings
from regraft.run.settings import MergeSettings
from regraft.run.spec import GraftSpec
from regraft.stages.destinations.owner import RunFingerprint, Sender
from regraft.stages.destinations.settings import PublishSettings
from regraft.stages.evaluate.evaluator import Evaluator
from regraft.stages.evaluate.suite import EvalSuite
from regraft.stages.export.programs import Converter
from regraft.stages.export.settings import ExportSettings
from regraft.stages.graft.grafting import Redo
from regraft.stages.tune.settings import TuneSettings

# `training`: beside a trainer of ours, and until its end. `tune`: the checkpoints are only read.
Mode = Literal["once", "watch", "scheduled", "training", "tune"]


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunContext:
    """The settings and inputs of one flow run. The last three fields are filled in when the inputs are resolved."""

    root: Path
    mode: Mode = "once"
    model: ModelSettings = field(default_factory=ModelSettings)
    graft: GraftSettings = field(default_factory=GraftSettings)
    merge: MergeSettings = field(default_factory=MergeSettings)
    retention: RetentionSettings | None = None  # None: nothing is deleted.
    suite: EvalSuite | None = None  # None: nothing is scored.
    publish: PublishSettings = field(default_factory=PublishSettings)
    tune: TuneSettings | None = None
    export: ExportSettings | None = None
    redo_final: bool = False
    run_fingerprint: RunFingerprint | None = None
    trainers_gpus: frozenset[str] = frozenset()
    training_failed: threading.Event = field(default_factory=threading.Event)
    pool: Pool = field(default_factory=Pool)
    residual_source: ResidualSource | None = None  # None in a run that grafts nothing.
    suite_key: str | None = None
    nodes: Nodes | None = None

    def resolved(self, may_export: bool) -> "RunContext":
        """Finds the residual once for the whole run, so that every graft uses the same commit of a hub model."""
        source = self.model.locate(self.graft, may_export)
        if self.suite:
            self.suite.check(self.model, self.graft)
        if self.suite and self.tune:
            self.tune.check(self.suite, self.model)
        if self.export:
            Converter(self.export).check(serves=self.suite is not None)
        if self.merge.python_bin:
            _check_interpreter(self.merge.python_bin)
        return replace(self, residual_source=source, suite_key=self.suite.verdict_key() if self.suite else None)

    @property
    def tends_checkpoints(self) -> bool:
        """Whether it answers for each one's graft."""
        return self.mode != "tune"

    @property
    def sender(self) -> Sender:
        return Sender(self.root, self.publish, self.run_fingerprint)

    @property
    def redo(self) -> Redo:
        return Redo(done=not self.merge.skip_done, final=self.redo_final)

    @property
    def evaluator(self) -> Evaluator | None:
        reserved = self.trainers_gpus if self.pool.beside_trainer.is_set() else frozenset()
        source = self.residual_source
        return Evaluator(self.root, self.suite, source, reserved) if self.suite and source else None

    def read_spec(self) -> GraftSpec | None:
        """With the inputs as they are now. Raises TransientError if one is out of reach."""
        if self.residual_source is None:
            return None
        with explaining_os_errors("an input"):
            for source in self.residual_source.by_role().values():
                if not os.listdir(source.folder):  # As a mount point is, while its share is down.
                    raise TransientError(f"{source.folder}: has become empty. Is its disk still mounted?")
            suite = self.suite_key if self.tends_checkpoints else None
            return GraftSpec(self.residual_source.records(), self.graft.options(), suite, self.suite_key)

    def remember_inputs(self) -> None:
        try:
            if self.mode != "training":  # A run has its own file.
                write_merge_settings(self.root, self.model, self.graft)
        except OSError as error:
            log.warning("a later command must name the inputs again: %s", explained(error, self.root))


def _check_interpreter(python: str) -> None:
    try:
        subprocess.run([python, "-P", "-c", "import regraft.stages.graft.grafting"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        raise UsageError(
            f"{python}: cannot run regraft. Install regraft in it, or unset PYTHON_BIN (merge.python_bin)."
        ) from None

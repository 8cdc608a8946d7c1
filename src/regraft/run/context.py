"""The settings and inputs that every stage of one flow run is given."""

import logging
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from regraft.core.errors import TransientError, explained, explaining_os_errors
from regraft.core.hardware.gpus import Gpu
from regraft.core.process.pool import Nodes, Pool
from regraft.graft.options import GraftOptions
from regraft.graft.settings import GraftSettings, ModelSettings
from regraft.graft.sources import ResidualSource, Source
from regraft.run.classify import State
from regraft.run.keeping import SomeSettings, Stages
from regraft.run.model import CheckpointModel
from regraft.run.retention.settings import RetentionSettings
from regraft.run.run_file import write_merge_settings
from regraft.run.settings import MergeSettings
from regraft.run.spec import GraftSpec

# `training`: beside a trainer that regraft started, and until its end. `tune`: the checkpoints are only read.
Mode = Literal["once", "watch", "scheduled", "training", "tune"]
# Given a checkpoint and the graft's options, it returns the best scale, and each scale that was tried with its scores.
ScaleSearch = Callable[[Source, GraftOptions], tuple[float, list[dict[str, float]]]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Redo:
    """Says which checkpoints are grafted again although they have a graft, or have failed."""

    done: bool = False  # Also those that are grafted, or have failed, with today's inputs.
    final: bool = False  # Also those that are cleaned up.

    def wants(self, model: CheckpointModel) -> bool:
        """True if this checkpoint is to be grafted, for the first time or again."""
        if model.state in (State.FINAL, State.DAMAGED):
            return self.final and bool(model.outdated or (self.done and model.state is State.FINAL))
        return model.state is State.PENDING or (self.done and model.state in (State.GRAFTED, State.FAILED))


@dataclass(frozen=True)
class RunContext:
    root: Path
    mode: Mode = "once"
    model: ModelSettings = field(default_factory=ModelSettings)
    graft: GraftSettings = field(default_factory=GraftSettings)
    merge: MergeSettings = field(default_factory=MergeSettings)
    retention: RetentionSettings | None = None  # None: nothing is deleted.
    stages: Stages = field(default_factory=Stages)
    redo_final: bool = False
    run_fingerprint: dict[str, str] | None = None  # The training's settings and data. None unless this run trains.
    trainers_gpus: frozenset[str] = frozenset()
    spare_gpus: tuple[Gpu, ...] | None = None  # The idle GPUs that the trainer leaves. None unless it trains on GPUs.
    training_failed: threading.Event = field(default_factory=threading.Event)
    pool: Pool = field(default_factory=Pool)

    # The rest is filled in when the inputs are resolved, partly by the stages.
    residual_source: ResidualSource | None = None  # None in a run that grafts nothing.
    nodes: Nodes | None = None
    gate_key: str | None = None  # The key of today's evaluation and gate. None if nothing is scored.
    models_wait_for_trainer: bool = False  # No GPU is left to run a model on until training has ended.
    writes_tuned: bool = False  # The run ends by writing ROOT/tuned, and is judged by that model.
    scale_search: "Callable[[RunContext], ScaleSearch] | None" = None  # Makes the search for `graft.scale: auto`.

    def settings(self, kind: type[SomeSettings]) -> SomeSettings | None:
        """Returns a stage's settings, by their class. None means that the stage is switched off."""
        return self.stages.settings_of(kind)

    @property
    def tends_checkpoints(self) -> bool:
        """True if this flow run must graft each checkpoint. Only the tune flow does not."""
        return self.mode != "tune"

    @property
    def redo(self) -> Redo:
        return Redo(done=not self.merge.skip_done, final=self.redo_final)

    def leaves_ungrafted(self, model: CheckpointModel) -> bool:
        """True if `merge.checkpoints` says that this checkpoint, which has no graft, is to get none."""
        is_bare = model.state is State.PENDING and not (model.graft_facts.exists or model.is_grafted_from_undo)
        return self.merge.checkpoints == "last" and is_bare and model.has_later_step

    def read_spec(self) -> GraftSpec | None:
        """Returns the inputs and settings that grafts must have today.

        Raises TransientError if an input model is out of reach.
        """
        if self.residual_source is None:
            return None
        with explaining_os_errors("an input"):
            for source in self.residual_source.by_role().values():
                if not os.listdir(source.folder):  # A mount point is empty while its share is down.
                    raise TransientError(f"{source.folder}: has become empty. Is its disk still mounted?")
            suite = self.gate_key if self.tends_checkpoints else None
            return GraftSpec(self.residual_source.records(), self.graft.options(), suite, self.gate_key)

    def remember_inputs(self) -> None:
        """Stores the models and the graft's settings in ROOT, so that a later command need not name them."""
        try:
            if self.mode != "training":  # A run that trains stores all of its settings.
                write_merge_settings(self.root, self.model, self.graft)
        except OSError as error:
            log.warning(
                "the graft's inputs could not be stored, so a later command must name the inputs again: %s",
                explained(error, self.root),
            )

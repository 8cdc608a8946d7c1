"""A run is a list of models: the graft of each checkpoint, and the tuned blend. These classes describe one of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.graft.manifest import Manifest
from regraft.graft.undo.record import record_folder
from regraft.run.classify import State, Verdict
from regraft.run.facts import Facts, GraftFacts
from regraft.run.record import Record
from regraft.run.scores import TUNED, Scores, content_key
from regraft.run.tuning import Tuning
from regraft.run.variants import Variants


@dataclass(frozen=True, kw_only=True)
class Model(Verdict, ABC):
    """One model of a run, as the disk showed it at one moment."""

    record: Record = field(default_factory=Record, compare=False)

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def graft(self) -> Path:
        """The folder of this model's grafted weights: a checkpoint's graft, or ROOT/tuned. It may not exist yet."""

    @property
    @abstractmethod
    def graft_facts(self) -> GraftFacts: ...

    @property
    @abstractmethod
    def save_key(self) -> str | None:
        """A key that tells this model from an earlier or later one of the same name. Clean-up does not change it."""

    @property
    def step(self) -> int | None:
        return None

    @property
    def manifest(self) -> Manifest | None:
        return self.graft_facts.manifest

    @property
    def variants(self) -> Variants | None:
        return self.graft_facts.own_variants

    @property
    def has_graft(self) -> bool:
        """True if the graft is whole, and counts as done."""
        return self.state in (State.GRAFTED, State.FINAL)

    @property
    def failed_the_gate(self) -> bool:
        return bool(self.scores and self.scores.gate_failures)

    @property
    def label(self) -> str:
        """The model's state as `regraft status` shows it, such as `grafted` or `gated`."""
        if self.failed_the_gate:
            return "gated"
        has_no_residual = self.state is State.GRAFTED and self.manifest and self.manifest.kind == "export"
        return "exported" if has_no_residual else self.state.value

    def for_a_child(self) -> Self:
        """Returns the model without cached file contents, so that it can be sent to a child process."""
        return self


@dataclass(frozen=True, kw_only=True)
class CheckpointModel(Model):
    """A checkpoint that a trainer saved, with its graft."""

    checkpoint: Checkpoint
    facts: Facts
    has_later_step: bool = False  # The run has a checkpoint with a higher step.

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def graft(self) -> Path:
        return self.checkpoint.graft

    @property
    def graft_facts(self) -> GraftFacts:
        return self.facts.graft

    @property
    def save_key(self) -> str | None:
        return self.fingerprint if self.has_source else self.graft_facts.made_from

    @property
    def step(self) -> int | None:
        return self.checkpoint.step

    @property
    def fingerprint(self) -> str:
        return self.facts.fingerprint

    @property
    def has_source(self) -> bool:
        """True if the trainer's own files are on the disk, and whole."""
        return bool(self.facts.saved) and not self.facts.why_incomplete

    @property
    def is_grafted_from_undo(self) -> bool:
        """True if a new graft would have to be made from the present graft and its undo record."""
        return self.state in (State.FINAL, State.DAMAGED) or self.facts.was_cleaned_in_place

    @property
    def weights_key(self) -> str | None:
        """The fingerprint of the weights as they were saved. None if they cannot be read, nor rebuilt by an undo."""
        if self.undo and self.graft_facts.undo_record:
            return self.graft_facts.undo_record.checkpoint
        is_whole = self.state is State.PRUNED and self.has_source
        return self.fingerprint if is_whole or self.state in (State.PENDING, State.GRAFTED) else None

    @property
    def undo(self) -> Path | None:
        """The folder of the undo record, once the checkpoint is cleaned up and that record stands for its weights."""
        graft = self.graft_facts
        is_in_force = self.state is State.FINAL and graft.undo_record and not graft.undo_flaw
        return record_folder(self.graft, graft.manifest) if graft.manifest and is_in_force else None

    def for_a_child(self) -> Self:
        return replace(self, checkpoint=self.checkpoint.reload())


@dataclass(frozen=True, kw_only=True)
class TunedModel(Model):
    """The best blend that the tuning search found, in ROOT/tuned.

    Its state is GRAFTED while it fits today's checkpoints, inputs and settings, and PENDING once it is outdated.
    """

    folder: Path
    facts: GraftFacts
    tuning: Tuning | None  # The search that it won.

    @property
    def name(self) -> str:
        return TUNED

    @property
    def graft(self) -> Path:
        return self.folder

    @property
    def graft_facts(self) -> GraftFacts:
        return self.facts

    @property
    def save_key(self) -> str | None:
        return content_key(self.manifest) if self.manifest else None

    @property
    def label(self) -> str:
        return "outdated" if self.state is State.PENDING else super().label

    @property
    def sources(self) -> tuple[str, ...]:
        """The names of the checkpoints that were blended."""
        return self.tuning.trials[self.tuning.winner].mix.checkpoints if self.tuning else ()


def checkpoints_among(models: Iterable[Model]) -> list[CheckpointModel]:
    return [model for model in models if isinstance(model, CheckpointModel)]


def scores_by_name(models: Iterable[Model]) -> dict[str, Scores]:
    return {model.name: model.scores for model in models if model.scores}


def with_own_files(models: list[CheckpointModel]) -> list[Checkpoint]:
    """Returns the checkpoints that still have their own files.

    In a layout with no end marker, the files that clean-up left could otherwise pass for a checkpoint.
    """
    return [model.checkpoint for model in models if model.facts.saved or model.state in (State.PENDING, State.GRAFTED)]

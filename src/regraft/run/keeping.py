"""What any command can ask of the stages, from the disk alone: what each one holds back, and what it has to show.

Clean-up, the backup, the release of a machine and `regraft status` loop over the stages with these questions, and name
none of them. The rest of a stage's interface, which only a flow uses, is in stage.py.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.core.errors import UnfinishedError
from regraft.run.marks import Marks
from regraft.run.model import CheckpointModel, Model, checkpoints_among, with_own_files
from regraft.run.record import RUN, Record, record_of
from regraft.run.resuming import resume_in
from regraft.run.retention.settings import RetentionSettings

Waiver = Literal["allow_gated", "allow_unpublished"]  # Keys of the `retention` section.
SomeSettings = TypeVar("SomeSettings")


class HeldBackError(UnfinishedError):
    """The rented machine is not released, because stopping or deleting it now could lose files or work."""


@dataclass(frozen=True)
class Run:
    """A run's folder, with its models as one scan found them: the checkpoints, oldest first, then the tuned model."""

    root: Path
    models: Sequence[Model]

    @cached_property
    def checkpoints(self) -> list[CheckpointModel]:
        return checkpoints_among(self.models)

    @cached_property
    def marks(self) -> Marks:
        return Marks(self.root)

    @cached_property
    def resume(self) -> Checkpoint | None:
        """The checkpoint that training would go on from."""
        return resume_in(self.marks, with_own_files(self.checkpoints))

    @cached_property
    def record(self) -> Record:
        """The record in ROOT/.regraft/records that is about the whole run, and not about one model."""
        return record_of(self.root, RUN)


class Keeper:
    """The part of a stage that says which files clean-up must keep, and which have copies elsewhere.

    The default methods keep nothing.
    """

    waiver: Waiver | None = None  # The setting that lets clean-up go ahead although this stage is not done.

    def holds(self, run: Run) -> Mapping[str, str]:
        """Returns why clean-up must wait, by the name of each model that this stage still needs."""
        return {}

    def files(self, root: Path, model: Model) -> Iterable[Path]:
        """Returns the files under ROOT that this stage has written for the model, and that the backup must keep."""
        return ()

    def facts(self, run: Run, model: Model) -> Mapping[str, str | None]:
        """Returns this stage's fields for one model in `regraft status`, such as where the model was published.

        Each key is the field's name in the output of `--json`.
        """
        return {}

    def has_copies(self, root: Path) -> bool:
        """True if this stage may have copied files of the run to another place."""
        return False

    def check_copies(self, root: Path, stages: "Stages") -> None:
        """Checks this stage's uploads, and forgets those that are gone from their destination.

        They are then uploaded again, and no deletion relies on them.
        """

    def copied_files(self, run: Run, stages: "Stages", at_stake: Set[Path]) -> Set[Path]:
        """Returns the local files of which this stage has a verified copy that outlives this machine.

        Raises HeldBackError if such a copy has changed. `at_stake` are the files that releasing the machine would wipe.

        Only copies of files that are `at_stake` need to be checked.
        """
        return frozenset()

    def is_waived(self, retention: RetentionSettings) -> bool:
        return self.waiver is not None and getattr(retention, self.waiver)


@dataclass(frozen=True)
class Stages:
    """The list of stages, with the settings that one command has for them."""

    members: Sequence[Keeper] = ()
    settings: Sequence[object] = ()

    def __iter__(self) -> Iterator[Keeper]:
        return iter(self.members)

    def settings_of(self, kind: type[SomeSettings]) -> SomeSettings | None:
        """Returns the settings object of the class `kind`, or None if the stage that it configures is switched off."""
        return next((settings for settings in self.settings if isinstance(settings, kind)), None)

    def holds(self, run: Run, retention: RetentionSettings) -> dict[str, str]:
        """Returns why clean-up must wait, by model name.

        If several stages still need a model, the first gives the reason.
        """
        reasons: dict[str, str] = {}
        for stage in self:
            if not stage.is_waived(retention):
                way_out = f"; retention.{stage.waiver} allows deleting it" if stage.waiver else ""
                for name, reason in stage.holds(run).items():
                    reasons.setdefault(name, reason + way_out)
        return reasons

    def before_the_gate(self, run: Run) -> set[str]:
        """Returns the names of the models that have failed the quality gate, or have yet to be checked by it."""
        return {name for stage in self if stage.waiver == "allow_gated" for name in stage.holds(run)}

    def check_copies(self, root: Path, retention: RetentionSettings | None = None) -> None:
        """Has each stage check that its uploads are still at their destination.

        A stage is skipped if `retention` lets clean-up go ahead without its uploads.
        """
        for stage in self:
            if stage.has_copies(root) and not (retention and stage.is_waived(retention)):
                stage.check_copies(root, self)

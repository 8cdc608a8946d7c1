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
    """Releasing the machine now could lose something."""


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
        """The record of the run as a whole."""
        return record_of(self.root, RUN)


class Keeper:
    """The part of a stage that answers for what must be kept. The defaults hold nothing back."""

    waiver: Waiver | None = None  # The setting that lets clean-up go ahead although this stage is not done.

    def holds(self, run: Run) -> Mapping[str, str]:
        """Returns why clean-up must wait, by the name of each model that this stage still needs."""
        return {}

    def files(self, root: Path, model: Model) -> Iterable[Path]:
        """Returns the files under ROOT that this stage has written for the model, and that the backup must keep."""
        return ()

    def facts(self, run: Run, model: Model) -> Mapping[str, str | None]:
        """Returns what `regraft status` shows of this stage's work on the model, by its key in the JSON."""
        return {}

    def has_copies(self, root: Path) -> bool:
        """True if this stage may have copied files of the run to another place."""
        return False

    def check_copies(self, root: Path, stages: "Stages") -> None:
        """Forgets each copy that is no longer there, so that it is made again and no deletion relies on it."""

    def copied_files(self, run: Run, stages: "Stages", at_stake: Set[Path]) -> Set[Path]:
        """Returns the files that have a verified copy which outlives this machine. Raises HeldBackError if one is bad.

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
        """Returns the settings of this class. None means that their stage is switched off."""
        return next((settings for settings in self.settings if isinstance(settings, kind)), None)

    def holds(self, run: Run, retention: RetentionSettings) -> dict[str, str]:
        """Returns why clean-up must wait, by model. Where several stages hold a model, the first gives the reason."""
        reasons: dict[str, str] = {}
        for stage in self:
            if not stage.is_waived(retention):
                way_out = f"; retention.{stage.waiver} allows deleting it" if stage.waiver else ""
                for name, reason in stage.holds(run).items():
                    reasons.setdefault(name, reason + way_out)
        return reasons

    def before_the_gate(self, run: Run) -> set[str]:
        """Returns the names of the models that have failed the gate, or that some stage has yet to judge."""
        return {name for stage in self if stage.waiver == "allow_gated" for name in stage.holds(run)}

    def check_copies(self, root: Path, retention: RetentionSettings | None = None) -> None:
        """Checks every stage's copies. With `retention`, it leaves out the stages whose holds are waived."""
        for stage in self:
            if stage.has_copies(root) and not (retention and stage.is_waived(retention)):
                stage.check_copies(root, self)

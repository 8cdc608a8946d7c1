"""What a stage is, what it is asked about, and what it answers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from regraft.checkpoints.layouts.places import trainers_folder
from regraft.core.errors import BusyError, InputError, RegraftError, StoppedError, explaining_os_errors
from regraft.core.process.pool import Progress
from regraft.run.context import RunContext
from regraft.run.retention.settings import RetentionSettings
from regraft.run.scan import CheckpointStatus
from regraft.run.scores import TUNED
from regraft.run.spec import GraftSpec
from regraft.run.tuned import TunedStatus

Slot = Literal["disk", "model", "network"]
ActionId = tuple[str, str]  # The stage's name, and the checkpoint's.


@dataclass(frozen=True)
class Snapshot:
    """ROOT at one moment: all that the scheduler and the summary know of the world."""

    context: RunContext
    spec: GraftSpec | None = None
    checkpoints: Mapping[str, CheckpointStatus] = field(default_factory=dict)  # Oldest first.
    found: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # What each stage's `look` returned.
    awaited: frozenset[str] = frozenset()  # Those that were seen in this run without their graft, or its scores.
    vanished: Mapping[str, CheckpointStatus] = field(default_factory=dict)  # Of those, as last seen.
    is_whole: bool = True  # False if only some checkpoints were read just now, so that `found` may be outdated.
    is_watching: bool = False  # More checkpoints may come.
    trainer_needs: int = 0  # The size of a running trainer's next checkpoint; 0 with no trainer.
    is_short_of_last_step: bool = False  # The newest checkpoint says that more steps were to come.
    room: int = 0
    tuned: TunedStatus | None = None
    saves_in: Path | None = None  # The trainer's folder, which with `merge.out` is not ROOT.
    passed_over: str | None = None  # Models in ROOT that are none of its checkpoints, and how to graft them.

    @property
    def models(self) -> Iterator[CheckpointStatus]:
        """All that can have a graft: the checkpoints, and then the tuned model."""
        return chain(self.checkpoints.values(), filter(None, [self.tuned]))

    def only(self, name: str) -> "Snapshot":
        def kept(values: Mapping[str, Any]) -> dict[str, Any]:
            return {name: values[name]} if name in values else {}

        found = {stage: kept(values) for stage, values in self.found.items()}
        tuned = self.tuned if name == TUNED else None
        return replace(self, checkpoints=kept(self.checkpoints), vanished=kept(self.vanished), found=found, tuned=tuned)


@dataclass(frozen=True, eq=False)
class Action:
    """One stage's work on one checkpoint."""

    stage: "Stage"
    name: str
    status: CheckpointStatus | None = None  # None if it concerns the whole run.
    inputs: Hashable = None  # After a failure, it is offered again when these change.
    lock: str | None = None  # Under ROOT. It waits while anyone holds that.
    once: bool = False  # The disk will not show that it is done.
    last: bool = False  # It waits until no checkpoint can come, and all else is done but uploads.
    not_before: float = 0.0
    writes: int = 0  # Bytes under ROOT.
    spares: int = 0  # Bytes that it must leave for the trainer.
    is_new: bool = False  # This run saw its checkpoint without a graft.

    @property
    def id(self) -> ActionId:
        return self.stage.name, self.name

    @property
    def label(self) -> str:
        """The name of its task run."""
        return self.stage.label.format(stage=self.stage.name, name=self.name)

    @property
    def subject(self) -> str:
        return self.stage.subject.format(self.name)


@dataclass(frozen=True)
class Done:
    """What an action achieved."""

    line: str | None = None  # For the log.
    event: str | None = None
    payload: Mapping[str, Any] = field(default_factory=dict)
    graft_seconds: float | None = None
    freed: int = 0
    published: str | None = None


class Stage(ABC):
    """A kind of work on each checkpoint. `after` and `before` are its edges in the graph."""

    name: str
    slot: Slot
    label = "{stage} {name}"
    subject = "{}"  # How messages name its action on a checkpoint,
    unfinished = "is still to come"  # and what they say if that was not done.
    failure_event: str | None = None
    runs_on_nodes = False
    failure_may_lapse = True  # A failure no longer counts once nothing is left to do, as when another merge did it.

    def __init__(self, after: Sequence[type["Stage"]] = (), before: Sequence[type["Stage"]] = ()) -> None:
        self.after, self.before = after, before

    def begin(self, context: RunContext) -> None:  # noqa: B027
        """Once ROOT is there."""

    def look(self, snapshot: Snapshot) -> Mapping[str, Any]:
        """Reads, by checkpoint, what `todo` needs beyond its status. After any action on one, its entry is dropped."""
        return {}

    def found(self, snapshot: Snapshot) -> Mapping[str, Any]:
        return snapshot.found.get(self.name, {})

    @abstractmethod
    def todo(self, snapshot: Snapshot) -> Iterable[Action]:
        """All that is not done, most urgent first. Pure, and lazy: the scheduler stops once the slots are full."""

    @abstractmethod
    def run(self, context: RunContext, action: Action, progress: Progress) -> Done | None:
        """None if it turns out to be done already. Raises on failure; a TransientError is retried."""

    def slots(self, context: RunContext) -> Sequence[Slot]:
        return (self.slot,)

    def holds_from_clean_up(self, retention: RetentionSettings) -> bool:
        """Whether a checkpoint stays while this stage, if it comes earlier, is not done with it."""
        return True

    def waits_for(self, earlier: "Stage", context: RunContext) -> bool:
        return True

    def shortfalls(self, snapshot: Snapshot) -> Iterable[str]:
        """What was asked for and is missing, although no action is left."""
        return ()

    def finish(self, snapshot: Snapshot) -> None:  # noqa: B027
        """Logs its last words."""


def attempt(context: RunContext, action: Action, progress: Progress) -> Done | None:
    """One try. An outage of the inputs is transient, and the loss of the checkpoint is not, however each shows."""
    try:
        with explaining_os_errors(action.subject):
            return action.stage.run(context, action, progress)
    except (StoppedError, BusyError):
        raise
    except RegraftError:
        with explaining_os_errors(context.root):
            there = {*os.listdir(trainers_folder(context.root)), *os.listdir(context.root)}
            if action.status and there.isdisjoint((action.name, action.status.checkpoint.path.name)):
                raise vanished(action.status) from None
        context.read_spec()
        raise


class VanishedError(InputError):
    """A checkpoint is gone, and regraft did not delete it."""


def vanished(status: CheckpointStatus) -> VanishedError:
    return VanishedError(f"{status.name}: it vanished from the run's folder. Does the trainer rotate its checkpoints?")

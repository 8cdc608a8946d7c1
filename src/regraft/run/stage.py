"""The interface of a stage: what a flow asks it, and what it answers."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

from regraft.checkpoints.layouts.places import bytes_of_run, trainers_folder
from regraft.core.errors import BusyError, InputError, RegraftError, StoppedError, explaining_os_errors
from regraft.core.findings import Finding
from regraft.core.formatting import size_text
from regraft.core.process.pool import Progress
from regraft.core.settings import Settings
from regraft.core.storage import free_bytes
from regraft.run.context import RunContext
from regraft.run.effort import Effort, JobSize
from regraft.run.keeping import Keeper, Run
from regraft.run.model import CheckpointModel, Model, TunedModel
from regraft.run.scores import TUNED
from regraft.run.spec import GraftSpec

Slot = Literal["disk", "model", "network"]  # What an action mainly uses. Only a few actions may use each at once.
ActionId = tuple[str, str]  # The name of the stage, and the name of the model.


@dataclass(frozen=True)
class Snapshot:
    """The state of ROOT at one moment. The scheduler and the run's summary read only this, and never the disk."""

    context: RunContext
    spec: GraftSpec | None = None
    checkpoints: Mapping[str, CheckpointModel] = field(default_factory=dict)  # Oldest first.
    found: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # What each stage's `look` returned.
    awaited: frozenset[str] = frozenset()  # The models that this flow run has seen without a graft, or without scores.
    vanished: Mapping[str, CheckpointModel] = field(default_factory=dict)  # Awaited ones that are gone, as last seen.
    is_whole: bool = True  # False if only some checkpoints were read just now, so that `found` may be outdated.
    is_watching: bool = False  # More checkpoints may come.
    trainer_needs: int = 0  # The size of a running trainer's next checkpoint. 0 if no trainer runs.
    is_short_of_last_step: bool = False  # The newest checkpoint says that more steps were to come.
    room: int = 0  # The bytes that may still be written under ROOT.
    tuned: TunedModel | None = None
    saves_in: Path | None = None  # The trainer's folder. With `merge.out`, that is not ROOT.
    passed_over: str | None = None  # A message about models in ROOT that are not checkpoints, and how to graft them.

    @property
    def models(self) -> Iterator[Model]:
        """The checkpoints, and then the tuned model."""
        return chain(self.checkpoints.values(), filter(None, [self.tuned]))

    def model(self, name: str) -> Model:
        return self.tuned if self.tuned and name == TUNED else self.checkpoints[name]

    @cached_property
    def run(self) -> Run:
        return Run(self.context.root, [*self.models])

    def only(self, name: str) -> "Snapshot":
        """Returns this snapshot without any model but the one named."""

        def kept(values: Mapping[str, Any]) -> dict[str, Any]:
            return {name: values[name]} if name in values else {}

        found = {stage: kept(values) for stage, values in self.found.items()}
        tuned = self.tuned if name == TUNED else None
        return replace(self, checkpoints=kept(self.checkpoints), vanished=kept(self.vanished), found=found, tuned=tuned)


@dataclass(frozen=True, eq=False)
class Action:
    """One stage's work on one model."""

    stage: "Stage"
    name: str
    model: Model | None = None  # None if the work concerns the whole run.
    inputs: Hashable = None  # An action that has failed is offered again when this value changes.
    lock: str | None = None  # A lock under ROOT. The action waits while anyone holds it.
    once: bool = False  # The disk will not show that the action is done, so it runs once in each flow run.
    last: bool = False  # The action waits until no checkpoint can come, and all other work but uploads is done.
    not_before: float = 0.0  # The earliest time at which it may start.
    writes: int = 0  # The bytes that it writes under ROOT.
    spares: int = 0  # The bytes that it must leave free for the trainer.
    is_new: bool = False  # This flow run has seen the checkpoint without a graft.

    @property
    def id(self) -> ActionId:
        return self.stage.name, self.name

    @property
    def label(self) -> str:
        """The name of this action's task run in Prefect."""
        return self.stage.label.format(stage=self.stage.name, name=self.name)

    @property
    def subject(self) -> str:
        """How a message names this action."""
        return self.stage.subject.format(self.name)

    def why_no_room(self, room: int) -> str:
        trainer = f", and the trainer's next checkpoint {size_text(self.spares)}" if self.spares else ""
        needs = f"its {self.stage.name} needs {size_text(self.writes)}{trainer}"
        return f"{needs}; there is room for {size_text(max(room, 0))}"


@dataclass(frozen=True)
class Done:
    """What a stage reports when it has finished one piece of work, such as a graft: for the log, Prefect and tables."""

    line: str | None = None  # A line for the log.
    event: str | None = None  # An event for Prefect, which carries `payload`.
    payload: Mapping[str, Any] = field(default_factory=dict)
    graft_seconds: float | None = None
    freed: int = 0
    note: str | None = None  # A note for the model's row in the table of checkpoints.


class Section(NamedTuple):
    """A stage's section of the config. If the user leaves the section out, the stage is switched off."""

    key: str
    settings: type[Settings]
    description: str | None = None
    is_always_on: bool = False  # The section has its defaults if it is left out, and also counts if nothing is grafted.


class Outlook(NamedTuple):
    """What preflight tells the stages about the training that is about to start."""

    restart: bool
    trainers_folder: Path
    inputs: Sequence[str]  # The paths and hub ids of the models, the script and the data.
    fingerprint: Callable[[], dict[str, str]]  # Returns what tells this run's training from another's.


class DiskNeed(NamedTuple):
    """What a stage adds to the run's folder, for preflight's prediction."""

    what: str = ""  # How the prediction names it.
    each_graft: int = 0  # Bytes that stay beside every graft.
    once: int = 0  # Bytes that stay once, beside the best graft.
    scratch: int = 0  # Further bytes that are needed only while the stage works.
    models: int = 0  # Further models, each as large as a graft.
    delays_cleanup: bool = False  # The stage holds every checkpoint until training has ended.


class Stage(Keeper):
    """One kind of work on a run's models. Each method has a default that does nothing.

    `after` and `before` name the stages that this one follows and precedes, for each model.
    """

    name: str
    section: Section | None = None
    slot: Slot = "disk"
    label = "{stage} {name}"  # The name of an action's task run.
    subject = "{}"  # How a message names this stage's action on a model.
    unfinished = "is still to come"  # What the summary says after the subject, if the action was not done.
    failure_event: str | None = None
    precedes_training = False
    changes_checkpoints = False  # The flow `tune`, which only reads checkpoints, leaves such a stage out.
    runs_on_nodes = False  # With `graft.cluster`, its work is spread over the cluster's nodes.
    failure_may_lapse = True  # A failure no longer counts once nothing is left to do, as when another merge did it.

    def __init__(self, after: Sequence[type["Stage"]] = (), before: Sequence[type["Stage"]] = ()) -> None:
        self.after, self.before = after, before

    # Before any work

    @property
    def check_name(self) -> str:
        """The name under which preflight reports an error that this stage raises."""
        return self.name

    def check_settings(self, context: RunContext) -> None:
        """Raises for a mistake in this stage's settings that would otherwise show only when the stage first works.

        Every flow calls it at the start, and so does preflight.
        """

    def check(self, context: RunContext, outlook: Outlook) -> Iterable[Finding]:
        """Returns the findings of preflight's slower checks, which run only before training."""
        return ()

    def disk_need(self, context: RunContext, parameters: int) -> DiskNeed:
        return DiskNeed()

    def effort(self, context: RunContext, size: JobSize) -> Effort:
        """Returns the work that this stage will do in the whole run, from which its time and cost are predicted."""
        return Effort()

    def describe(self, context: RunContext) -> str | None:
        """Returns this stage's line in a dry run."""
        return None

    def resolve(self, context: RunContext) -> RunContext:
        """Returns the context with whatever this stage adds to it for other stages.

        It is called after the base, the instruct model and the residual have been located.
        """
        return context

    def begin(self, context: RunContext) -> None:
        """Lets the stage prepare for its work. It is called once in each flow run, as soon as ROOT exists."""

    # The work

    def look(self, snapshot: Snapshot) -> Mapping[str, Any]:
        """Reads from the disk what this stage's `todo` needs beyond the snapshot, and returns it by model name.

        The scheduler drops a model's entry after any action on that model, until the next full scan.
        """
        return {}

    def found(self, snapshot: Snapshot) -> Mapping[str, Any]:
        """Returns what this stage's `look` read from the disk for this snapshot, by model name."""
        return snapshot.found.get(self.name, {})

    def todo(self, snapshot: Snapshot) -> Iterable[Action]:
        """Yields the actions that are not done, the most urgent first. It must not read the disk."""
        return ()

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done | None:
        """Does one action, or returns None if it turns out to be done already. A TransientError is retried."""
        raise NotImplementedError(f"{self.name} offers actions, so it must define `run`")

    def slots(self, context: RunContext) -> Sequence[Slot]:
        return (self.slot,)

    def waits_for(self, earlier: "Stage", context: RunContext) -> bool:
        """True if this stage leaves a model alone until the earlier stage is done with it."""
        return True

    # At the end

    def shortfalls(self, snapshot: Snapshot) -> Iterable[str]:
        """Yields a message for each result that the user asked for, that is missing, and that no action can supply."""
        return ()

    def summary(self, context: RunContext, done: Mapping[str, Done]) -> str | None:
        """Returns this stage's part of the run's summary. `done` is what it achieved, by model."""
        return None

    def finish(self, snapshot: Snapshot) -> None:
        """Lets the stage tidy up or log a closing message.

        It is called once, when all stages of the flow run have ended their work.
        """


def attempt(context: RunContext, action: Action, progress: Progress) -> Done | None:
    """Runs a stage's action once.

    If it fails because its checkpoint has vanished, or because an input's disk is out of reach, that cause is raised in
    place of the action's own error.
    """
    try:
        with explaining_os_errors(action.subject):
            return action.stage.run(context, action, progress)
    except (StoppedError, BusyError):
        raise
    except RegraftError:
        with explaining_os_errors(context.root):
            there = {*os.listdir(trainers_folder(context.root)), *os.listdir(context.root)}
        file_name = action.model.checkpoint.path.name if isinstance(action.model, CheckpointModel) else action.name
        if action.model and there.isdisjoint((action.name, file_name)):
            raise VanishedError.of(action.name) from None
        context.read_spec()
        raise


class VanishedError(InputError):
    """A checkpoint is gone, and regraft did not delete it."""

    @classmethod
    def of(cls, name: str) -> "VanishedError":
        return cls(f"{name}: it vanished from the run's folder. Does the trainer rotate its checkpoints?")


def room_in(context: RunContext, beside_trainer: bool) -> int:
    """Returns the bytes that may be written under ROOT. Beside a trainer, `retention.disk_budget` limits them too."""
    budget = context.retention.disk_budget if context.retention and beside_trainer else None
    return min(free_bytes(context.root), budget - bytes_of_run(context.root)) if budget else free_bytes(context.root)


def stages_of(context: RunContext) -> list[Stage]:
    """Returns the stages that work in this flow run."""
    stages = (stage for stage in context.stages if isinstance(stage, Stage))
    return [stage for stage in stages if context.tends_checkpoints or not stage.changes_checkpoints]

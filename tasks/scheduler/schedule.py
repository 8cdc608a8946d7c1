"""Decides which actions start now. It reads nothing from the disk, and knows no stage by name."""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from logging import INFO, WARNING

from regraft.core.errors import BusyError, TransientError
from regraft.run.stage import Action, ActionId, Done, Snapshot, Stage, VanishedError
from regraft.tasks.scheduler.graph import Graph
from regraft.tasks.scheduler.slots import places

_BUSY_SECONDS = 0.5  # The wait before asking again for a lock that another process holds.
_MOST_REPEATS = 3  # How often work is repeated that succeeds and comes undone, as on a disk that damages grafts.
_MOST_RUNNING = 64  # Each running action takes a thread, also while it waits to retry.


@dataclass(frozen=True)
class Outcome:
    """How an action ended, after all of its retries."""

    inputs: Hashable
    ended: float = 0.0
    done: Done | None = None
    error: BaseException | None = None
    was_watching: bool = False


Outcomes = Mapping[ActionId, Sequence[Outcome]]  # Each action's successes, and its failure if that came last.


@dataclass
class Decision:
    actions: list[Action] = field(default_factory=list)
    wake: float = math.inf  # When an action that waits will be due.
    notices: dict[str, tuple[int, str]] = field(default_factory=dict)  # Why actions wait. Each is logged once.


def with_outcome(earlier: Sequence[Outcome], outcome: Outcome) -> list[Outcome]:
    return [*(past for past in earlier if past.error is None), outcome]


def open_actions(stage: Stage, snapshot: Snapshot, outcomes: Outcomes) -> Iterator[Action]:
    """Yields the actions that a stage still has to do."""
    for action in stage.todo(snapshot):
        if not (action.once and any(outcome.error is None for outcome in outcomes.get(action.id, ()))):
            yield action


def schedule(
    graph: Graph,
    snapshot: Snapshot,
    running: Collection[Action],
    outcomes: Outcomes,
    now: float,
    resting: Collection[ActionId] = (),
) -> Decision:
    """Returns the actions to start. `resting` are those of `running` that wait to retry, and so hold no slot."""
    turn = _Turn(graph, snapshot, outcomes, now, list(running), resting)
    short_of_room, last = list[Action](), list[Action]()
    for stage in reversed(graph):  # Finishing a checkpoint, and freeing its space, comes before starting the next.
        for action in turn.ready(stage):
            if action.last:
                last.insert(0, action)
            elif turn.has_room(action):
                turn.start(action)
            else:
                short_of_room.append(action)
                break
    # If no trainer runs and no running action could free space, an action is tried anyway, and reports what it lacks.
    for action in short_of_room:
        if not (snapshot.trainer_needs or turn.active):
            turn.start(action)
    for action in last:
        may_get_more = snapshot.is_watching or not snapshot.is_whole or turn.decision.wake < math.inf
        earlier = graph.upstream[action.stage]
        is_alone = all(other.stage.slot == "network" and other.stage not in earlier for other in turn.running)
        if is_alone and not may_get_more and turn.has_slot(action.stage):
            turn.start(action)
    return turn.decision


@dataclass
class _Turn:
    """One round of scheduling, which knows the actions that it has started so far."""

    graph: Graph
    snapshot: Snapshot
    outcomes: Outcomes
    now: float
    running: list[Action]
    resting: Collection[ActionId]
    decision: Decision = field(default_factory=Decision)

    @property
    def active(self) -> list[Action]:
        return [action for action in self.running if action.id not in self.resting]

    def start(self, action: Action) -> None:
        self.running.append(action)
        self.decision.actions.append(action)

    def ready(self, stage: Stage) -> Iterator[Action]:
        actions = open_actions(stage, self.snapshot, self.outcomes)
        while self.has_slot(stage) and (action := next(actions, None)):
            if not self._is_blocked(action) and self._is_due(action):
                yield action

    def has_slot(self, stage: Stage) -> bool:
        context = self.snapshot.context
        taken = Counter(key for action in self.active for key in places(action.stage, context))
        is_free = all(taken[key] < count for key, count in places(stage, context).items())
        return is_free and len(self.running) < _MOST_RUNNING

    def has_room(self, action: Action) -> bool:
        trainer = self.snapshot.trainer_needs
        # Running actions may have most of their files still to write.
        room = self.snapshot.room - (sum(other.writes for other in self.active) if trainer else 0)
        if not action.writes or room >= action.writes + trainer:
            return True
        if trainer or self.active:
            self.decision.notices[f"room {action.name}"] = WARNING, f"{action.name} waits: {action.why_no_room(room)}"
        return False

    def _is_blocked(self, action: Action) -> bool:
        stage = action.stage
        for other in self.running:
            is_related = other.stage is stage or self._waits(other.stage, stage) or self._waits(stage, other.stage)
            holds_its_lock = action.lock and other.lock == action.lock and other.id not in self.resting
            if holds_its_lock or (other.name == action.name and is_related):
                return True
        alone = self.snapshot.only(action.name)
        earlier = (before for before in self.graph.upstream[stage] if self._waits(stage, before))
        return any(any(open_actions(before, alone, self.outcomes)) for before in earlier)

    def _waits(self, later: Stage, earlier: Stage) -> bool:
        return earlier in self.graph.upstream[later] and later.waits_for(earlier, self.snapshot.context)

    def _is_due(self, action: Action) -> bool:
        context, due = self.snapshot.context, self._offered_again(action)
        if math.inf in (due, action.not_before):
            return False
        if context.models_wait_for_trainer and self.snapshot.is_watching and "model" in action.stage.slots(context):
            self.decision.notices["trainer's GPUs"] = INFO, "the trainer has the GPUs, so scoring waits until it ends"
            return False
        if action.not_before > self.now:
            quiet = f"its files have not changed for {context.merge.stable_seconds:g} s"
            self.decision.notices[f"stable {action.name}"] = INFO, f"{action.name} is held until {quiet}"
            patience = {"once": context.merge.poll_seconds, "scheduled": 0}.get(context.mode, math.inf)
            due = max(due, action.not_before) if action.not_before - self.now <= patience else math.inf
        if due > self.now:
            self.decision.wake = min(self.decision.wake, due)
        return due <= self.now

    def _offered_again(self, action: Action) -> float:
        """Returns the time at which an action may next be tried, or infinity for never.

        An action that has used up its retries is tried again only with `--watch`, or after its inputs have changed.
        """
        if action.name in self.snapshot.vanished and self._is_known_to_be_gone(action.name):
            return math.inf
        same = [outcome for outcome in self.outcomes.get(action.id, ()) if outcome.inputs == action.inputs]
        if not same or same[-1].error is None:
            return 0 if len(same) < _MOST_REPEATS else math.inf
        last = same[-1]
        if isinstance(last.error, BusyError):
            return last.ended + _BUSY_SECONDS
        if not isinstance(last.error, TransientError) or not last.was_watching:
            return math.inf
        pause = max(self.snapshot.context.merge.retry_cooldown_seconds, _BUSY_SECONDS)
        return last.ended + pause if self.snapshot.is_watching else 0  # The watch ends with one more try.

    def _is_known_to_be_gone(self, name: str) -> bool:
        """True if any action has reported the checkpoint's loss.

        The action's inputs do not matter, since a scan may have seen the checkpoint half deleted, with another
        fingerprint.
        """
        ended = (outcome for stage in self.graph for outcome in self.outcomes.get((stage.name, name), ()))
        return any(isinstance(outcome.error, VanishedError) for outcome in ended)

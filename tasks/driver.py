"""The loop of every flow: scan ROOT, decide, start tasks, and wait, until there is nothing left to wait for."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from regraft.core.errors import BusyError, TransientError
from regraft.run.context import RunContext
from regraft.run.locks import is_held
from regraft.run.stage import Action, ActionId, Done, Snapshot, Stage, stages_of
from regraft.tasks.policy import Ended, call
from regraft.tasks.run import FlowReporter
from regraft.tasks.scheduler.graph import Graph
from regraft.tasks.scheduler.scanning import Scanner
from regraft.tasks.scheduler.schedule import Outcome, schedule, with_outcome
from regraft.tasks.scheduler.slots import Slots
from regraft.tasks.scheduler.summary import conclude
from regraft.tasks.stages import outage_retries, report, start, tell_of_failure

log = logging.getLogger(__name__)


def for_each_checkpoint(run: FlowReporter, inputs: Ended[RunContext], is_training: Callable[[], bool] = bool) -> None:
    """Takes each checkpoint through the stages, and then reports. Raises if anything failed or is unfinished."""
    context = inputs.result()
    graph = Graph(stages_of(context))
    run.context, slots = context, Slots(context, run.wake)
    running: dict[Action, Future[Ended[Done | None]]] = {}
    outcomes: dict[ActionId, list[Outcome]] = {}
    task_runs: dict[ActionId, Ended[Any]] = {}
    is_last_look = False
    with Scanner(context, graph, is_training) as scanner:
        while True:
            run.wake.clear()
            finished = {action: running.pop(action).result() for action in list(running) if running[action].done()}
            for action, ended in finished.items():
                outcome = Outcome(action.inputs, time.time(), ended.value, ended.error, scanner.is_watching)
                outcomes[action.id] = with_outcome(outcomes.get(action.id, ()), outcome)
                slots.resting.discard(action.id)
                if ended.state:
                    task_runs[action.id] = run.leaves[action.stage.name] = ended
                if ended.error:
                    tell_of_failure(run, action, ended.error)
                elif ended.value:
                    run.should_notify = True
                    scanner.note_news()
            snapshot = _scan(scanner, context, [action.name for action in finished], is_last_look)
            decision = schedule(graph, snapshot, running, outcomes, time.time(), frozenset(slots.resting))
            for key, (level, notice) in decision.notices.items():
                scanner.say_once(notice, key, level)
            for action in decision.actions:
                if action.lock and is_held(context.root, action.lock):  # Asking first spares a failed task run.
                    scanner.say_once(f"{action.lock} is in the hands of another regraft process")
                    running[action] = Future()
                    running[action].set_result(Ended(None, error=BusyError()))
                else:
                    after = _followed(graph, action.stage, action.name, task_runs) or [inputs]
                    after = [*after, *run.leaves.values()] if action.last else after
                    running[action] = start(run, context, action, slots, after)
                running[action].add_done_callback(lambda _: run.wake.set())
            run.show_checkpoints(snapshot, outcomes)
            is_over = not (running or snapshot.is_watching) and decision.wake == math.inf
            if is_over and snapshot.is_whole:
                break
            is_last_look = is_over or (not running and scanner.end_watch_if_idle())
            if not is_last_look:
                run.wake.wait(max(min(scanner.seconds_to_next_look, decision.wake - time.time()), 0))
    _finish(run, graph, snapshot, outcomes)


def _scan(scanner: Scanner, context: RunContext, changed: list[str], whole: bool) -> Snapshot:
    """Scans ROOT, and returns its snapshot.

    Only a failed scan is retried as a Prefect task, because `regraft merge --watch` makes thousands of scans.
    """
    with suppress(TransientError):
        return scanner.look(changed, whole=whole)
    while True:
        try:
            return call("scan", partial(scanner.look, whole=True), retries=outage_retries(context)).result()
        except TransientError as error:
            if not scanner.is_watching or scanner.end_watch_if_idle():
                raise
            scanner.say_once(
                f"the run's folder could not be scanned, and regraft keeps trying: {error}", level=logging.WARNING
            )
            time.sleep(min(context.merge.poll_seconds, 2))


def _followed(graph: Graph, stage: Stage, name: str, task_runs: dict[ActionId, Ended[Any]]) -> list[Ended[Any]]:
    """Returns the task runs of the stages just before `stage` for one model, for the edges of Prefect's graph.

    If such a stage had no work for the model, the stages before it are taken.
    """
    found: list[Ended[Any]] = []
    for earlier in graph.follows[stage]:
        ended = task_runs.get((earlier.name, name))
        found += [ended] if ended else _followed(graph, earlier, name, task_runs)
    return found


def _finish(run: FlowReporter, graph: Graph, snapshot: Snapshot, outcomes: dict[ActionId, list[Outcome]]) -> None:
    conclusion = conclude(graph, snapshot, outcomes)
    run.summary, run.should_notify = conclusion.summary, run.should_notify or conclusion.error is not None
    if run.should_notify:
        run.show_checkpoints(snapshot, outcomes, final=True)
    if run.should_notify and snapshot.context.gate_key and snapshot.checkpoints:
        run.leaves = {"report": report(run, snapshot, run.leaves.values())}
    for warning in conclusion.warnings:
        log.warning("%s", warning)
    for stage in graph:
        stage.finish(snapshot)
    if conclusion.error:
        raise conclusion.error

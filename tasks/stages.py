"""The Prefect tasks that locate the input models, run the stages' actions, and write the report."""

import logging
import subprocess
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from regraft.core.errors import (
    BusyError,
    InputError,
    RegraftError,
    StoppedError,
    TransientError,
    UsageError,
    explaining_os_errors,
)
from regraft.core.formatting import time_left
from regraft.run.context import RunContext
from regraft.run.run_file import was_trained_directly
from regraft.run.stage import Action, Done, Snapshot, attempt, stages_of
from regraft.stages.evaluate.overview import overview_of
from regraft.stages.evaluate.report import write_report
from regraft.tasks.cluster import Cluster
from regraft.tasks.policy import NO_RETRIES, OUTAGE, Ended, Retries, call, submit
from regraft.tasks.run import FlowReporter
from regraft.tasks.scheduler.slots import Slots

_PROGRESS_SECONDS = 10

log = logging.getLogger(__name__)


def usual_retries(context: RunContext) -> Retries:
    return Retries.of(context.merge.retries, context.merge.retry_cooldown_seconds)


def outage_retries(context: RunContext) -> Retries:
    return OUTAGE if context.merge.retries else NO_RETRIES


def resolve_inputs(context: RunContext, may_export: bool, after: Iterable[Ended[Any]] = ()) -> Ended[RunContext]:
    def resolve() -> RunContext:
        try:
            with explaining_os_errors("an input"):
                resolved = _resolved(context, may_export)
        except InputError as error:
            if context.mode == "training":  # Preflight has just read the inputs, so their names are right.
                raise TransientError(str(error)) from None
            raise
        address, source = context.graft.cluster, resolved.residual_source
        nodes = Cluster(address, context.root, source, context.pool.stop) if address and source else None
        return replace(resolved, nodes=nodes)

    return call("resolve inputs", resolve, after, outage_retries(context))


def _resolved(context: RunContext, may_export: bool) -> RunContext:
    """Finds the residual once for the whole run, so that every graft uses the same commit of a hub model."""
    may_be_direct = context.mode == "training" or was_trained_directly(context.root)
    source = context.model.locate(context.graft, may_export, may_be_direct=may_be_direct)
    context = replace(context, residual_source=source)
    for stage in stages_of(context):
        stage.check_settings(context)
        context = stage.resolve(context)
    if context.merge.python_bin:
        _check_interpreter(context.merge.python_bin)
    return context


def _check_interpreter(python: str) -> None:
    try:
        subprocess.run([python, "-P", "-c", "import regraft.run.stage"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        raise UsageError(f"{python}: cannot run regraft. Install regraft in it, or unset merge.python_bin.") from None


def start(
    run: FlowReporter, context: RunContext, action: Action, slots: Slots, after: Iterable[Ended[Any]]
) -> "Future[Ended[Done | None]]":
    """Starts one action as a task run, with its retries, its progress and its event."""
    started = logged = time.monotonic()

    def show_progress(done: int, total: int) -> None:
        nonlocal logged
        run.outbox.progress(action.label, done / total)
        if time.monotonic() - logged > _PROGRESS_SECONDS:
            logged = time.monotonic()
            left = time_left(logged - started, done, total - done)
            log.info("%s: %.0f%% done%s", action.label, 100 * done / total, left)

    def work() -> Done | None:
        with slots.taking(action):
            done = attempt(context, action, show_progress)
        if done and done.line:
            log.info("%s", done.line)
        if done and done.event:
            run.outbox.event(done.event, context.root / action.name, **done.payload)
        return done

    return submit(action.stage.name, work, after, usual_retries(context), action.label)


def tell_of_failure(run: FlowReporter, action: Action, error: BaseException) -> None:
    if isinstance(error, StoppedError | BusyError):
        return
    log.error("%s failed: %s", action.label, error)
    if action.stage.failure_event and isinstance(error, RegraftError):
        run.outbox.event(action.stage.failure_event, run.context.root / action.name, error=str(error))


def report(run: FlowReporter, snapshot: Snapshot, after: Iterable[Ended[Any]]) -> Ended[None]:
    return call("report", partial(_report, run, snapshot), after, usual_retries(snapshot.context))


def _report(run: FlowReporter, snapshot: Snapshot) -> None:
    from regraft.stages.evaluate.plots import plots

    root, models = snapshot.context.root, list(snapshot.models)
    with explaining_os_errors(root):
        overview = overview_of(root, models)
        pictures = plots(overview)
        run.outbox.table("scores", overview.table(), "Scores")
        if overview.tuning:
            run.outbox.table("trials", overview.tuning.trial_rows(), "Trials, on the selection half")
            run.outbox.table("winner", overview.tuning.reported_rows(), "The winner, on the reporting half")
        for title, url in pictures.items():
            run.outbox.image(url, title)
        log.info("the report is %s", write_report(overview, pictures))

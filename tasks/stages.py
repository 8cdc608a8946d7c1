"""One Prefect task for each stage, with its retries, event and progress; and those before and after the stages."""

import logging
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from regraft.core.errors import BusyError, InputError, RegraftError, StoppedError, TransientError, explaining_os_errors
from regraft.run.context import RunContext
from regraft.run.stage import Action, Done, Snapshot, attempt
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
                resolved = context.resolved(may_export)
        except InputError as error:
            if context.mode == "training":  # Preflight has just read them, so it is no wrong name.
                raise TransientError(str(error)) from None
            raise
        address, source = context.graft.cluster, resolved.residual_source
        nodes = Cluster(address, context.root, source, context.pool.stop) if address and source else None
        return replace(resolved, nodes=nodes)

    return call("resolve inputs", resolve, after, outage_retries(context))


def start(
    run: FlowReporter, context: RunContext, action: Action, slots: Slots, after: Iterable[Ended[Any]]
) -> "Future[Ended[Done | None]]":
    logged = time.monotonic()

    def show_progress(done: int, total: int) -> None:
        nonlocal logged
        run.outbox.progress(action.label, done / total)
        if time.monotonic() - logged > _PROGRESS_SECONDS:
            logged = time.monotonic()
            log.info("%s: %.0f%%", action.label, 100 * done / total)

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

    root, statuses = snapshot.context.root, list(snapshot.models)
    with explaining_os_errors(root):
        overview = overview_of(root, statuses)
        pictures = plots(overview)
        run.outbox.table("scores", overview.table(), "Scores")
        if overview.tuning:
            run.outbox.table("trials", overview.tuning.trial_rows(), "Trials, on the selection half")
            run.outbox.table("winner", overview.tuning.reported_rows(), "The winner, on the reporting half")
        for title, url in pictures.items():
            run.outbox.image(url, title)
        log.info("the report is %s", write_report(overview, pictures))

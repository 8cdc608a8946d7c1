"""The Prefect tasks that come before the stages' own: preflight, synthesize and train."""

import contextvars
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from regraft.core.errors import StoppedError, UnfinishedError, together
from regraft.core.findings import Finding
from regraft.stages.backup.sending import backing_up_texts
from regraft.stages.destinations.owner import Sender
from regraft.stages.synthesize.entry import write_texts
from regraft.stages.synthesize.plan import Synthesis
from regraft.tasks.policy import Ended, Retries, call, submit
from regraft.tasks.preflight.entry import preflight_checks
from regraft.tasks.preflight.report import Report
from regraft.tasks.preflight.request import PreflightRequest
from regraft.tasks.run import FlowReporter
from regraft.train.launch.job import Job
from regraft.train.launch.session import MOST_HALVINGS, Session
from regraft.train.launch.settings import TrainSettings

_LEVELS = {"ok": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}

log = logging.getLogger(__name__)


def preflight(run: FlowReporter, request: PreflightRequest, after: Iterable[Ended[Any]] = ()) -> Ended[Report]:
    """Runs preflight in a child, so that the flow's process never holds torch's memory."""

    def check() -> Report:
        report = run.context.pool.call("preflight", partial(preflight_checks, request), in_our_python=True)
        # A flow checks again after a restore, and after `synthesize`.
        told = set(map(_without_free_space, run.findings))
        for finding in report.findings:
            if _without_free_space(finding) not in told:
                log.log(_LEVELS[finding.level], "%s", finding)
        run.findings = report.findings
        run.outbox.table("preflight", [vars(finding) for finding in report.findings], "Preflight")
        report.raise_if_failed()
        return report

    run.has_failed_preflight = True
    checked = call("preflight", check, after, Retries.of(1, 0))
    run.has_failed_preflight, run.leaves = False, {"preflight": checked}
    return checked


def _without_free_space(finding: Finding) -> Finding:
    """Cuts the disk's free space from a finding. That figure changes all the time, and is no news while it suffices."""
    if (finding.level, finding.check) == ("ok", "disk"):
        return replace(finding, message=finding.message.partition("; ")[0])
    return finding


def synthesize(run: FlowReporter, settings: TrainSettings, plan: Synthesis, after: Ended[Any]) -> Ended[None]:
    def write() -> None:
        work = partial(backing_up_texts, Sender.of(run.context), partial(write_texts, plan))
        report = run.context.pool.call("synthesize", work, in_our_python=True)
        for line in report.lines():
            log.info("%s", line)
        rows = [
            {"file": file.path, "kept": f"{file.kept:,}", "tokens": f"{file.tokens:,}", "dropped": file.drops}
            for file in report.files.values()
        ]
        run.outbox.table("synthesize", rows, "Generated texts")

    return call("synthesize", write, [after], Retries.of(settings.retries, settings.retry_cooldown_seconds))


@contextmanager
def training(
    run: FlowReporter, job: Job, run_file: dict[str, Any], checked: Ended[Report], restart: bool
) -> Iterator[Callable[[], bool]]:
    """Trains while the body runs, and yields a function that says whether training still goes on.

    Whatever fails in the body, the trainer finishes. `run_file` has the settings to store in ROOT.
    """
    pool, settings = run.context.pool, job.train

    def show_progress(share: float, summary: str) -> None:
        log.info("progress: %s", summary)
        run.outbox.progress("training", share, summary)

    def train() -> str:
        try:
            with pool.counted():
                return session.train()
        except UnfinishedError as error:
            raise StoppedError(str(error)) if pool.stop.is_set() else error from None

    def tell(ended: Ended[str]) -> None:
        outcome = "unfinished" if isinstance(ended.error, UnfinishedError) else "failed" if ended.error else "finished"
        detail = str(ended.error or ended.value)
        log.log(logging.ERROR if outcome == "failed" else logging.INFO, "%s", detail)
        run.outbox.event("training.ended", run.context.root, outcome=outcome, detail=detail)
        run.leaves["train"] = ended
        if ended.error:
            run.context.training_failed.set()
        told.set()
        run.wake.set()

    session = Session(job, checked.result().batch, pool.stop, run.wake.set, show_progress)
    told = threading.Event()
    # The session tells Prefect which failures to retry, because running out of memory is not counted among them.
    retries = Retries.of(settings.retries + MOST_HALVINGS, settings.retry_cooldown_seconds)
    errors: list[BaseException] = []
    with session.claiming(run_file, restart):
        try:
            trainer, context = submit("train", train, [checked], retries), contextvars.copy_context()
            trainer.add_done_callback(lambda future: context.run(tell, future.result()))
            try:
                yield lambda: not told.is_set()
            except Exception as error:
                errors.append(error)
                if not told.is_set():
                    log.error("grafting has stopped, and training goes on: %s", error)
            told.wait()
        except BaseException:
            pool.close()  # While we still hold the trainer's lock.
            raise
    trained = trainer.result()
    if errors := [error for error in (trained.error, *errors) if error]:
        raise together(errors)
    run.how_training_ended = trained.result()

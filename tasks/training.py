"""preflight and train."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from regraft.config import RunConfig
from regraft.errors import UnfinishedError, together
from regraft.launch.job import Batch
from regraft.launch.session import MOST_HALVINGS, Session, place_here
from regraft.merging.background import Background
from regraft.preflight.findings import Report
from regraft.preflight.request import PreflightRequest
from regraft.process.calls import call_in_child
from regraft.tasks.policy import step
from regraft.tasks.run import Run

_LEVELS = {"ok": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}

log = logging.getLogger(__name__)


@step("preflight", retries=1)
def preflight(run: Run, request: PreflightRequest) -> Report:
    """In a child, so that the flow never holds torch's memory."""
    report = call_in_child("preflight", request.check, run.work.stop)
    for finding in report.findings:
        log.log(_LEVELS[finding.level], "%s", finding)
    run.reporter.table("preflight", [vars(finding) for finding in report.findings], "Preflight")
    report.raise_if_failed()
    return report


@step("train")
def train(run: Run, session: Session) -> str:
    with run.work.counted_child():
        return session.train()


@contextmanager
def training(run: Run, config: RunConfig, batch: Batch, restart: bool) -> Iterator[Background]:
    """Trains in the background. Whatever goes wrong in the body, the trainer is left to finish."""

    def show_progress(share: float, summary: str) -> None:
        log.info("progress: %s", summary)
        run.reporter.progress("training", share, summary)

    work, settings = run.work, config.train
    session = Session(config.job(), batch, work.stop, work.wake.set, show_progress)
    work.trainers_gpus = frozenset(gpu.uuid for gpu in place_here(config.job()).gpus)
    # The session counts the failures itself, because running out of memory is not one of them.
    task = train.with_options(
        retries=settings.retries + MOST_HALVINGS, retry_delay_seconds=settings.retry_cooldown_seconds
    )
    with session.claiming(config.for_run_file(), restart):
        trainer = Background(partial(_train_and_tell, run, partial(task, run, session)), work.wake)
        errors: list[BaseException] = []
        try:
            try:
                yield trainer
            except Exception as error:
                errors.append(error)
                if not trainer.done:
                    log.error("grafting has stopped, and training goes on: %s", error)
            trainer.wait()
        finally:
            work.end()  # While we still hold the trainer's lock.
    if errors := [error for error in (trainer.error, *errors) if error]:
        raise together(errors)
    run.summary = "; ".join(filter(None, (trainer.result, run.summary)))


def _train_and_tell(run: Run, attempts: Callable[[], str]) -> str:
    try:
        summary = attempts()
    except Exception as error:
        outcome = "unfinished" if isinstance(error, UnfinishedError) else "failed"
        run.reporter.event("training.ended", run.work.root, outcome=outcome, detail=str(error))
        raise
    log.info("%s", summary)
    run.reporter.event("training.ended", run.work.root, outcome="finished", detail=summary)
    return summary

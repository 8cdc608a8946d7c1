"""graft, verify, evaluate, publish, back up and clean up, and the watcher that starts them."""

import logging
from functools import partial

from regraft.errors import BusyError, RegraftError, StoppedError
from regraft.evaluate.overview import cells, overview_of
from regraft.evaluate.report import write_report
from regraft.graft.manifest import Manifest
from regraft.graft.settings import ModelSettings
from regraft.layouts.checkpoint import Checkpoint
from regraft.layouts.model_files import GRAFT_FOLDER
from regraft.merging.background import Background
from regraft.merging.outcome import announce_retention, conclude
from regraft.merging.watcher import Mode, Steps, Watcher
from regraft.retention.delete import Cleaned
from regraft.rundir.scan import CheckpointStatus
from regraft.tasks.cluster import Cluster
from regraft.tasks.policy import step
from regraft.tasks.run import Run

log = logging.getLogger(__name__)


def prepare(run: Run, model: ModelSettings, may_export: bool) -> None:
    work = run.work
    work.prepare(model, may_export)
    if work.graft_settings.cluster and work.residual_source:
        cluster = Cluster(work.graft_settings.cluster, work.root, work.residual_source, work.stop)
        work.spread(cluster, cluster.size)


@step("graft {checkpoint.name}")
def graft(run: Run, checkpoint: Checkpoint) -> Manifest | None:
    return run.work.graft(checkpoint, lambda done, total: run.reporter.progress(checkpoint.name, done / total))


@step("verify {checkpoint.name}")
def verify(run: Run, checkpoint: Checkpoint) -> None:
    run.work.verify(checkpoint)


@step("evaluate {checkpoint.name}")
def evaluate(run: Run, checkpoint: Checkpoint) -> None:
    run.should_notify = True
    scores = run.work.evaluate(checkpoint)
    for metric, text in cells(scores).items():
        log.info("%s: %s", metric, text)
    if scores.gate_failures:
        log.warning("%s failed the gate: %s", checkpoint.name, "; ".join(scores.gate_failures))
    scores = {metric: measure.value for metric, measure in scores.metrics.items()}
    run.reporter.event("graft.scored", checkpoint.path, scores=scores, gate_failures=scores.gate_failures)


@step("publish {entry.name}")
def publish(run: Run, status: CheckpointStatus) -> None:
    run.should_notify = True
    run.reporter.event("graft.published", status.checkpoint.path, url=run.work.publish(status))


@step("back up {checkpoint.name}")
def back_up(run: Run, checkpoint: Checkpoint) -> None:
    run.should_notify = True
    if url := run.work.back_up(checkpoint):
        run.reporter.event("checkpoint.backed-up", checkpoint.path, url=url)


@step("back up the undo records")
def back_up_undo(run: Run) -> None:
    run.should_notify = True
    run.work.back_up_undo()


@step("report")
def report(run: Run) -> None:
    from regraft.evaluate.plots import plots

    run.work.link_best()
    overview = overview_of(run.work.root, run.work.scan())
    pictures = plots(overview)
    run.reporter.table("scores", overview.table(), "Scores")
    for title, url in pictures.items():
        run.reporter.image(url, title)
    log.info("the report is %s", write_report(overview, pictures))


@step("clean up")
def clean_up(run: Run, skip: set[str]) -> Cleaned:
    return run.work.clean_up(skip)


def graft_and_verify(run: Run, checkpoint: Checkpoint) -> None:
    run.should_notify = True
    try:
        if manifest := run.with_retries(graft)(checkpoint):
            run.with_retries(verify)(checkpoint)
            folder = str(checkpoint.path / GRAFT_FOLDER)
            run.reporter.event("checkpoint.grafted", checkpoint.path, graft=folder, warnings=manifest.report.warnings)
    except (StoppedError, BusyError):
        raise
    except RegraftError as error:
        run.reporter.event("graft.failed", checkpoint.path, error=str(error))
        raise


def watch(run: Run, mode: Mode, trainer: Background | None = None) -> str:
    """Graft, verify and clean up each checkpoint as it becomes ready. Returns the summary, or raises it."""
    announce_retention(run.work)
    steps = Steps(
        graft=partial(graft_and_verify, run),
        clean_up=run.with_retries(clean_up),
        evaluate=run.with_retries(evaluate),
        publish=run.with_retries(publish),
        back_up=run.with_retries(back_up),
        back_up_undo=run.with_retries(back_up_undo),
        verify=run.with_retries(verify),
        report=lambda statuses: run.show_checkpoints(statuses, watcher.failures),
    )
    watcher = Watcher(run.work, steps, mode, trainer)
    watcher.run()
    run.should_notify |= bool(run.work.freed)
    if run.should_notify:
        run.show_checkpoints(run.work.scan(), watcher.cleanup_failures | watcher.failures, final=True)
    if run.work.suite and run.should_notify and run.work.scan():
        report(run)
    run.summary = conclude(run.work, watcher, mode, trained_here=trainer is not None)
    return run.summary

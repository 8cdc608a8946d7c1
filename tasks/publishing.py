"""A flow's tasks around its upload destinations: checking, restoring, reserving, and releasing the machine."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from prefect.exceptions import TerminationSignal

from regraft.core.errors import RegraftError, StoppedError, UnfinishedError, explained, explaining_os_errors, together
from regraft.core.formatting import few
from regraft.core.process.pool import Pool
from regraft.run.context import RunContext
from regraft.run.keeping import HeldBackError
from regraft.stages.backup import restoring
from regraft.stages.backup import sending as backup
from regraft.stages.destinations import lease
from regraft.stages.destinations.owner import Sender
from regraft.stages.destinations.settings import publish_settings
from regraft.stages.release import releasing as release
from regraft.tasks.policy import Ended, call
from regraft.tasks.run import FlowReporter
from regraft.tasks.scheduler.scanning import uploads_left
from regraft.tasks.stages import usual_retries

log = logging.getLogger(__name__)


def check_destinations(context: RunContext) -> Ended[None]:
    def check() -> None:
        for url in publish_settings(context.stages).destinations:
            context.pool.call(url, partial(Sender.of(context).check, url), in_our_python=True)

    return call("check destinations", check)


def restore(context: RunContext, after: Ended[Any]) -> Ended[str | None]:
    """Runs the Prefect task that fetches the run from its backup.

    The task's result is the name of the checkpoint that was fetched, or None if the disk was up to date.
    """
    fetch = partial(context.pool.call, "restore", partial(restoring.restore, Sender.of(context)), in_our_python=True)
    return call("restore", fetch, [after], usual_retries(context))


@contextmanager
def holding_destinations(run: FlowReporter) -> Iterator[None]:
    """Keeps other runs from writing to this run's upload destinations until the block ends.

    If training or `regraft merge --watch` is told to stop, it first backs up the newest checkpoint.
    """
    context = run.context
    if not publish_settings(context.stages).destinations or context.mode == "scheduled":
        yield
        return
    with lease.holding(context.root, publish_settings(context.stages).destinations):
        try:
            yield
        except (KeyboardInterrupt, TerminationSignal):
            if publish_settings(context.stages).backup and context.mode in ("training", "watch"):
                _back_up_before_stopping(run.context)
            raise


def _back_up_before_stopping(context: RunContext) -> None:
    """Backs up the newest checkpoint after a signal to stop, which may mean that a spot machine is being taken away.

    All other child processes are ended first, to free the network link.
    """
    context.pool.close()
    log.info("backing up the newest checkpoint before stopping. A second Ctrl-C or SIGTERM stops without the backup")
    pool: Pool = type(context.pool)()
    try:
        pool.call("the backup", partial(backup.back_up_newest, Sender.of(context)))
    except (RegraftError, KeyboardInterrupt, TerminationSignal) as error:
        cause = str(error) if isinstance(error, RegraftError) else "That was interrupted."
        raise RegraftError(
            f"stopped, and the newest checkpoint is not backed up, so keep this machine's disk. {cause} "
            f"`regraft merge {context.root}` sends it."
        ) from None


@contextmanager
def releasing(run: FlowReporter, top: Path, *, allowed: bool = True) -> Iterator[None]:
    """Stops or deletes the rented machine after the `with` block, if `publish.release` asks for that.

    It does so even if the block failed. The machine stays if preflight failed, or if the run was stopped, since a
    person is then present.
    """
    run.release_pending &= allowed
    if not run.release_pending:
        yield
        return
    release.release_commands(publish_settings(run.context.stages))
    errors: list[BaseException] = []
    try:
        yield
    except Exception as error:
        if isinstance(error, StoppedError) or run.context.pool.stop.is_set() or run.has_failed_preflight:
            raise
        errors.append(explained(error, top) if isinstance(error, OSError) else error)
    context = run.context

    def last_words() -> None:
        if context.pool.stop.is_set():
            raise StoppedError("the run was stopped")
        log.info(
            "the machine is being released: %s", next(iter(errors), run.summary)
        )  # This may be the log's last line.
        run.notify(next(iter(errors), None), "The machine is being released.")
        run.outbox.event("machine.releasing", context.root)
        run.outbox.logs()
        run.outbox.flush()
        run.notifications.flush()

    def release_machine() -> None:
        with explaining_os_errors(context.root):
            if left := uploads_left(context):
                raise HeldBackError(f"{few(left)} is not done")
            release.release(Sender.of(context), context.stages, top, context.mode == "training", last_words)

    try:
        call("release", release_machine, run.leaves.values(), usual_retries(context))
    except RegraftError as error:
        run.outbox.event("release.held", context.root, reason=str(error))
        kind = UnfinishedError if isinstance(error, HeldBackError) else RegraftError
        errors.append(kind(f"the machine was not released: {str(error).rstrip('.')}."))
    else:
        run.release_pending, run.has_notified = False, True
        run.summary += "; the machine is released"
    if errors:
        raise together(errors)

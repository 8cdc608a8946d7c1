"""What every flow run is wrapped in: reporting, and an end that leaves no child behind."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from regraft.config import MergeConfig
from regraft.errors import RegraftError, UnfinishedError, explaining_os_errors
from regraft.evaluate.suite import EvalSuite
from regraft.merging.outcome import table
from regraft.merging.work import Work
from regraft.retention.settings import RetentionSettings
from regraft.rundir.scan import CheckpointStatus
from regraft.tasks.blocks import load_blocks, secrets_in_environment
from regraft.tasks.reporting import Reporter, logs_in_prefect

_TABLE_SECONDS = 60
STILL_BILLED = "The machine was not released, and goes on costing money."

log = logging.getLogger(__name__)


class Run:
    """Not a dataclass, so that Prefect hands it to tasks as it is, and does not walk through it."""

    def __init__(self, flow_name: str, work: Work, blocks: list[Any]) -> None:
        self.work = work
        self.reporter = Reporter()
        self.summary = ""
        self.should_notify = True  # False for a scheduled merge that found nothing to do.
        self.release_pending = bool(work.publishing.release)
        self.has_said_goodbye = False  # The notification went out ahead of the release.
        self._flow_name, self._blocks = flow_name, blocks
        self._table: list[dict[str, str]] = []
        self._table_sent = time.monotonic()

    def with_retries(self, task: Any) -> Any:
        settings = self.work.settings
        retrying = task.with_options(retries=settings.retries, retry_delay_seconds=settings.retry_cooldown_seconds)
        return partial(retrying, self)

    def notify(self, error: BaseException | None, postscript: str = "") -> None:
        is_failure = isinstance(error, Exception) and not isinstance(error, UnfinishedError)
        verdict = "finished" if error is None else "failed" if is_failure else "is unfinished"
        subject = f"regraft {self._flow_name} {verdict}: {self.work.root}"
        text = self.summary if error is None else str(error) if isinstance(error, RegraftError) else repr(error)
        for block in self._blocks:
            self.reporter.later(object(), partial(block.notify, f"{text or subject}\n{postscript}".strip(), subject))

    def show_checkpoints(
        self, statuses: list[CheckpointStatus], failures: dict[str, str], *, final: bool = False
    ) -> None:
        """Each sending is a new artifact, so a long watch sends one only now and then, and only if it differs."""
        if final or time.monotonic() - self._table_sent > _TABLE_SECONDS:
            rows = table(self.work, statuses, failures)
            if rows and rows != self._table:
                self._table, self._table_sent = rows, time.monotonic()
                self.reporter.table("checkpoints", rows, "Checkpoints")


@contextmanager
def running(
    flow_name: str, root: Path, config: MergeConfig, retention: RetentionSettings | None, suite: EvalSuite | None
) -> Iterator[Run]:
    with logs_in_prefect(), secrets_in_environment(config.publish.secrets):
        work = Work(root, None, config.graft, config.merge, retention, suite, config.publish)
        run, error = Run(flow_name, work, load_blocks(config.notify)), None
        try:
            with explaining_os_errors(root):
                yield run
        except BaseException as raised:
            error = raised
            raise
        finally:
            # A cancel reaches only the flow's own thread: the tasks learn of it here.
            work.end()
            if run.release_pending:
                log.warning("%s", STILL_BILLED)
            if (run.should_notify or error) and not run.has_said_goodbye:
                run.notify(error, STILL_BILLED * run.release_pending)
            run.reporter.close()

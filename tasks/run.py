"""Wraps every flow run: it sets up reporting, and ends all child processes when the run ends."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from regraft.core.errors import BusyError, RegraftError, UnfinishedError, explaining_os_errors
from regraft.core.findings import Finding
from regraft.core.masking import masked
from regraft.core.process.pool import Pool
from regraft.run.context import RunContext
from regraft.run.locks import lock_in
from regraft.run.stage import Snapshot
from regraft.stages.destinations.settings import publish_settings
from regraft.tasks.blocks import load_blocks, secrets_in_environment
from regraft.tasks.policy import Ended
from regraft.tasks.reporting import Outbox, recorded_in_prefect
from regraft.tasks.scheduler.schedule import Outcomes
from regraft.tasks.scheduler.summary import table

_TABLE_SECONDS = 60
STILL_BILLED = "The machine was not released, and goes on costing money."

log = logging.getLogger(__name__)


class FlowReporter:
    """What one flow run has to tell: its summary, its table of checkpoints, and its notification."""

    def __init__(self, flow_name: str, context: RunContext, blocks: list[Any]) -> None:
        self.context = context
        self.outbox, self.notifications = Outbox(), Outbox(patience=30)  # A dead server delays no notification.
        self.wake = threading.Event()  # Set when it is worth looking at ROOT again.
        self.leaves: dict[str, Ended[Any]] = {}  # The latest run of each task: what the report and the release follow.
        self.summary = ""
        self.how_training_ended = ""  # The log says this when it happens, so only the notification adds it.
        self.should_notify = context.mode != "scheduled"  # A scheduled merge that found nothing to do says nothing.
        self.release_pending = bool(publish_settings(context.stages).release) and context.mode != "scheduled"
        self.has_failed_preflight = False
        self.findings: list[Finding] = []  # The findings of the latest preflight.
        self.has_notified = False  # A run that releases its machine notifies before the release.
        self._flow_name, self._blocks = flow_name, blocks
        self._table: list[dict[str, str]] = []
        self._table_made = time.monotonic()

    def notify(self, error: BaseException | None, postscript: str = "") -> None:
        is_failure = isinstance(error, Exception) and not isinstance(error, UnfinishedError)
        verdict = "finished" if error is None else "failed" if is_failure else "is unfinished"
        subject = f"regraft {self._flow_name} {verdict}: {self.context.root}"
        if error is None:
            text = "; ".join(filter(None, (self.how_training_ended, self.summary)))
        else:
            text = str(error) if isinstance(error, RegraftError) else repr(error)
        body = masked(f"{text or subject}\n{postscript}".strip())
        for block in self._blocks:
            self.notifications.later(object(), partial(block.notify, body, subject))

    def show_checkpoints(self, snapshot: Snapshot, outcomes: Outcomes, *, final: bool = False) -> None:
        """Sends the table of checkpoints to Prefect's UI.

        Each table becomes a new artifact, so one is sent rarely, and only if it has changed.
        """
        if final or time.monotonic() - self._table_made > _TABLE_SECONDS:
            rows, self._table_made = table(snapshot, outcomes), time.monotonic()
            if rows and rows != self._table:
                self._table = rows
                self.outbox.table("checkpoints", rows, "Checkpoints")


@contextmanager
def running(flow_name: str, context: RunContext, notify: list[str]) -> Iterator[FlowReporter]:
    """Wraps a flow run. `notify` names the notification blocks that are told of its end."""
    secrets = publish_settings(context.stages).secrets
    with recorded_in_prefect(context.root) as record, secrets_in_environment(secrets):
        pool = Pool(context.merge.python_bin, context.merge.nice)
        run, error = FlowReporter(flow_name, replace(context, pool=pool), load_blocks(notify)), None
        try:
            with explaining_os_errors(context.root):
                yield run
            record(run.summary)
        except BaseException as raised:
            error = raised
            raise
        finally:
            pool.close()  # A cancel reaches only the flow's own thread: the tasks learn of it here.
            if run.release_pending:
                log.warning("%s", STILL_BILLED)
            if (run.should_notify or error) and not run.has_notified:
                run.notify(error, STILL_BILLED if run.release_pending else "")
            run.outbox.close()
            run.notifications.close()


@contextmanager
def only_scheduled_merge(root: Path) -> Iterator[bool]:
    """Holds ROOT's lock for scheduled runs of the merge flow. Yields False if another such run has it.

    A file lock is used because Prefect's concurrency limits stay taken after a run is killed.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(lock_in(root, "scheduled-merge", root))
        except BusyError:
            log.info("the last scheduled merge is still at work, so this one does nothing")
            yield False
        else:
            yield True

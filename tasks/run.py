"""What every flow run is wrapped in: reporting, and an end that leaves no child behind."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from regraft.config import MergeConfig
from regraft.errors import RegraftError, UnfinishedError, explaining_os_errors
from regraft.evaluate.exam import Exam
from regraft.merging.outcome import table
from regraft.merging.work import Work
from regraft.retention.settings import RetentionSettings
from regraft.root.survey import Entry
from regraft.tasks.notifications import load_blocks
from regraft.tasks.reporting import Reporter, logs_in_prefect

_TABLE_SECONDS = 60


class Run:
    """Not a dataclass, so that Prefect hands it to tasks as it is, and does not walk through it."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.reporter = Reporter()
        self.summary = ""
        self.is_news = True  # False for a scheduled merge that found nothing to do.
        self._table: list[dict[str, str]] = []
        self._table_sent = time.monotonic()

    def show_checkpoints(self, entries: list[Entry], failures: dict[str, str], *, final: bool = False) -> None:
        """Each sending is a new artifact, so a long watch sends one only now and then, and only if it differs."""
        if final or time.monotonic() - self._table_sent > _TABLE_SECONDS:
            rows = table(self.work, entries, failures)
            if rows and rows != self._table:
                self._table, self._table_sent = rows, time.monotonic()
                self.reporter.table("checkpoints", rows, "Checkpoints")


@contextmanager
def running(
    flow_name: str, root: Path, config: MergeConfig, retention: RetentionSettings | None, exam: Exam | None
) -> Iterator[Run]:
    with logs_in_prefect():
        blocks = load_blocks(config.notify)
        run, verdict = Run(Work(root, None, config.graft, config.merge, retention, exam)), "finished"
        try:
            with explaining_os_errors(root):
                yield run
        except BaseException as error:
            is_failure = isinstance(error, Exception) and not isinstance(error, UnfinishedError)
            verdict, run.is_news = "failed" if is_failure else "is unfinished", True
            run.summary = str(error) if isinstance(error, RegraftError) else repr(error)
            raise
        finally:
            # A cancel reaches only the flow's own thread: the tasks learn of it here.
            run.work.end()
            for block in blocks if run.is_news else ():
                subject = f"regraft {flow_name} {verdict}: {root}"
                run.reporter.later(object(), partial(block.notify, run.summary or subject, subject))
            run.reporter.close()

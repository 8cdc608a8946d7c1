"""Logs and progress bars on standard error."""

import io
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_BAR_AFTER_SECONDS = 1.0
_LOGGED_BAR_SECONDS = 10.0


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return prefix + record.getMessage()


def show_logs() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the locale cannot spell must not end the command.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("regraft")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Appears only once the work has proved long: on a terminal after a second, in a log after ten."""
    started = time.monotonic()
    delay, interval = (_BAR_AFTER_SECONDS, 0.1) if sys.stderr.isatty() else (_LOGGED_BAR_SECONDS,) * 2
    bar: Any = None

    def show(done: int, total: int) -> None:
        nonlocal bar
        if bar is not None:
            bar.update(done - bar.n)
        elif done < total and time.monotonic() - started > delay:
            from tqdm import tqdm

            bar = stack.enter_context(
                tqdm(desc=label, initial=done, total=total, unit="B", unit_scale=True, mininterval=interval)
            )

    with ExitStack() as stack:
        yield show


def print_table(rows: list[list[str]]) -> None:
    rows = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())

"""Logs and progress bars on standard error."""

import errno
import io
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

from regraft.core.errors import RegraftError, UnfinishedError
from regraft.core.masking import masked

_READER_GONE = (errno.EPIPE, errno.EIO)
_BAR_AFTER_SECONDS = 1.0
_LOGGED_BAR_SECONDS = 10.0


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return prefix + masked(super().format(record))


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    def handleError(self, record: logging.LogRecord) -> None:
        if getattr(sys.exception(), "errno", None) in _READER_GONE:
            _silence(self.stream)
        else:
            super().handleError(record)


def say(text: str, stream: TextIO | None = None) -> None:
    """Prints `text`. If the reader has gone, as after `| head` or a closed terminal, the command carries on."""
    stream = stream or sys.stdout
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        if error.errno not in _READER_GONE:
            raise
        _silence(stream)


def _silence(stream: TextIO) -> None:
    """Points `stream` at /dev/null. Otherwise Python would fail to flush it at exit, and change the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def explain(error: BaseException) -> int:
    """Prints the error that ends the command, and returns the exit status for it."""
    text = masked(str(error) if isinstance(error, RegraftError) else repr(error))
    say(f"{'unfinished' if isinstance(error, UnfinishedError) else 'error'}: {text}", sys.stderr)
    return error.exit_status if isinstance(error, RegraftError) else 1


def show_logs() -> None:
    """Sends regraft's log to standard error, with secrets masked."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the locale cannot spell must not end the command.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = _Handler()
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("regraft")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the bytes done and the total, and draws a progress bar.

    The bar appears only for long work: after one second on a terminal, and after ten in a log.
    """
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
    """Prints rows in aligned columns. A cell with unprintable characters is escaped."""
    rows = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())

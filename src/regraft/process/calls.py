"""Calls one of our functions in a process of its own, so that its memory goes back to the machine."""

import base64
import gc
import logging
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from regraft.errors import RegraftError, StoppedError, TransientError
from regraft.process.supervisor import Command, describe_status, started

_PREFIX = "regraft-message "
_LINES_KEPT = 8

log = logging.getLogger(__name__)
Result = TypeVar("Result")


class Caller(Protocol):
    """`call_in_child`, or something that has it called elsewhere."""

    def __call__(
        self,
        subject: str,
        call: Callable[[], Result],
        stop: threading.Event,
        *,
        python: str | None,
        background: bool,
        progress: Callable[[int, int], None] | None,
    ) -> Result: ...


def call_in_child(
    subject: str,
    call: Callable[[], Result],
    stop: threading.Event,
    *,
    python: str | None = None,
    background: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Result:
    """`call` must pickle. Its log records are logged here, and its RegraftError is raised here."""
    if stop.is_set():
        raise StoppedError(f"{subject}: stopped")
    argv = [python or sys.executable, "-P", "-m", __name__]
    outcome: dict[str, Any] = {}
    other_output: list[str] = []
    # On busy cores, OpenMP threads that spin while they wait for one another make scoring several times slower.
    env = {"OMP_WAIT_POLICY": "PASSIVE"} if background else {}
    with started(Command(argv, env, stdin=pickle.dumps(call), background=background)) as child:
        for lines in child.ticks():
            if stop.is_set():
                child.stop()
            for line in lines:
                match _decode(line):
                    case "log", level, text:
                        log.log(level, "%s", text)
                    case "progress", done, total:
                        if progress:
                            progress(done, total)
                    case kind, value:
                        outcome[kind] = value
                    case _:
                        other_output = [*other_output, line][-_LINES_KEPT:]
    if "result" in outcome:
        result: Result = outcome["result"]
        return result
    if stop.is_set():
        raise StoppedError(f"{subject}: stopped")
    if "error" in outcome:
        raise outcome["error"]
    assert child.status is not None
    message = "\n".join([f"{subject}: its process {describe_status(child.status)}.", *other_output])
    raise TransientError(message) if child.status > 128 else RegraftError(message)


def send_progress(done: int, total: int) -> None:
    """For a function that runs in the child."""
    _send("progress", done, total)


def _send(*message: object) -> None:
    # The line starts afresh, in case a library has left a progress bar unfinished.
    sys.stdout.write(f"\n{_PREFIX}{base64.b64encode(pickle.dumps(message)).decode()}\n")
    sys.stdout.flush()


def _decode(line: str) -> tuple[Any, ...] | None:
    if not line.startswith(_PREFIX):
        return None
    try:
        return tuple(pickle.loads(base64.b64decode(line.removeprefix(_PREFIX))))
    except (ValueError, EOFError, pickle.UnpicklingError):  # The child was killed in mid-line.
        return None


class _ToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _send("log", record.levelno, record.getMessage())


def _serve() -> None:
    gc.set_threshold(50_000)  # Collecting less often shortens the imports.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.getLogger("regraft").addHandler(_ToParent())
    logging.getLogger("regraft").setLevel(logging.INFO)
    try:
        _send("result", pickle.load(sys.stdin.buffer)())
    except RegraftError as error:
        _send("error", error)
    except MemoryError:
        _send("error", TransientError("the machine ran out of memory. Free some."))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGTERM)


if __name__ == "__main__":
    _serve()

"""Starts a child behind a guard, reads its output, and stops it."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

_GUARD = Path(__file__).with_name("guard.py")
_LINE_END = re.compile(rb"\r\n|\r|\n")


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)  # Added to ours.
    cwd: Path | None = None
    log: Path | None = None  # The output is appended here, even after we are gone.
    grace: float = 10.0  # Seconds between SIGTERM and SIGKILL.
    background: bool = False  # Lowest CPU and I/O priority.
    ranks_only: bool = False  # A trainer: only its ranks get the SIGTERM.
    stdin: bytes = b""
    locks: Sequence[int] = ()  # Descriptors that stay open until the child's last worker has ended.


class Child:
    def __init__(self, guard: "subprocess.Popen[bytes]", lifeline: int, output: IO[bytes], position: int) -> None:
        self._guard, self._lifeline, self._output, self._position = guard, lifeline, output, position
        self._partial_line = b""

    @property
    def status(self) -> int | None:
        """None while it runs. 128 + N if signal N ended it."""
        status = self._guard.poll()
        return status if status is None or status >= 0 else 128 - status

    def stop(self) -> None:
        """SIGTERM now, and SIGKILL for all that is left after the grace time."""
        self._guard.terminate()

    def kill(self) -> None:
        with suppress(BrokenPipeError):
            os.write(self._lifeline, b"!")

    def new_lines(self) -> list[str]:
        ended = self.status is not None
        text = self._partial_line
        while chunk := os.pread(self._output.fileno(), 1 << 20, self._position):
            text += chunk
            self._position += len(chunk)
        *lines, self._partial_line = _LINE_END.split(text + b"\n" if ended else text)
        return [line.decode(errors="replace") for line in lines if line.strip()]

    def ticks(self, seconds: float = 0.05) -> Iterator[list[str]]:
        """The new lines, if any, every so many `seconds`, until the child has ended and all are read."""
        while self.status is None:
            with suppress(subprocess.TimeoutExpired):
                self._guard.wait(seconds)
            yield self.new_lines()
        yield self.new_lines()


@contextmanager
def started(command: Command) -> Iterator[Child]:
    """On leaving, the child and all its workers have ended."""
    with ExitStack() as stack:
        output = stack.enter_context(command.log.open("a+b") if command.log else _memory_file())
        stdin = stack.enter_context(_memory_file())
        stdin.write(command.stdin)
        stdin.seek(0)
        theirs, ours = os.pipe()
        stack.callback(os.close, ours)
        position = os.fstat(output.fileno()).st_size
        options = {"lifeline": theirs, "grace": command.grace, "background": command.background}
        options["ranks_only"] = command.ranks_only
        try:
            guard = subprocess.Popen(
                [sys.executable, "-P", str(_GUARD), json.dumps(options), *command.argv],
                env={**os.environ, **command.env},
                cwd=command.cwd,
                stdin=stdin,
                stdout=output,
                stderr=output,
                pass_fds=(theirs, *command.locks),
                start_new_session=True,
            )
        finally:
            os.close(theirs)
        try:
            yield Child(guard, ours, output, position)
        finally:
            guard.terminate()
            if guard.wait() < 0:  # The guard itself was killed, and could not tidy up.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(guard.pid, signal.SIGKILL)


def _memory_file() -> IO[bytes]:
    """Where possible not on a disk, which may be full."""
    return open(os.memfd_create("regraft"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def describe_status(status: int) -> str:
    with suppress(ValueError):
        return f"was killed by {signal.Signals(status - 128).name}"
    return f"exited with status {status}"

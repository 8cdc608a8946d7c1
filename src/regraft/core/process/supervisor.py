"""Starts a child process, reads its output, and stops it.

Each child is started by a guard process, `guard.py`, which ends the child and its workers if regraft dies.
"""

import json
import mmap
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

_GUARD = Path(__file__).with_name("guard.py")
_LINE_END = re.compile(rb"\r\n|\r|\n")
_READ_BYTES = 1 << 18
_LONGEST_LINE = 1 << 14  # A longer line is cut to this many bytes.


@dataclass(frozen=True)
class Command:
    """A command to run, and how to run it."""

    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)  # Added to regraft's own environment.
    cwd: Path | None = None
    log: Path | None = None  # The output is appended to this file, even after regraft has ended.
    grace: float = 10.0  # Seconds between SIGTERM and SIGKILL.
    nice: int | None = None  # Added to the child's niceness. If set, the child also gets the lowest I/O priority.
    # For a trainer, its checkpoints' folder. Only the ranks then get SIGTERM, and the kill waits while a save grows.
    trains_in: Path | None = None
    stdin: bytes = b""
    locks: Sequence[int] = ()  # Descriptors that stay open until the child's last worker has ended.
    pipes: Sequence[int] = ()  # Descriptors that the child itself gets.


class Child:
    """A command that is running as a child process. A guard process ends it if regraft dies."""

    def __init__(
        self, guard: "subprocess.Popen[bytes]", lifeline: int, output: IO[bytes], position: int, keeps_output: bool
    ) -> None:
        self._guard, self._lifeline, self._output, self._position = guard, lifeline, output, position
        self._keeps_output, self._partial_line, self._is_behind = keeps_output, b"", False

    @property
    def status(self) -> int | None:
        """The exit status, or None while the child runs. It is 128 + N if signal N ended the child."""
        status = self._guard.poll()
        return status if status is None or status >= 0 else 128 - status

    def stop(self) -> None:
        """Asks the child process to stop, with SIGTERM. Whatever still runs after the grace period gets SIGKILL."""
        self._guard.terminate()

    def kill(self) -> None:
        """Kills the child and its workers at once."""
        with suppress(BrokenPipeError):
            os.write(self._lifeline, b"!")

    def restore_priority(self) -> bool:
        """Raises the CPU priority of all of the child process's threads back to that of regraft's own process.

        Returns False if the system refuses, as it does for most users.
        """
        import psutil

        ours = os.getpriority(os.PRIO_PROCESS, 0)
        try:
            with suppress(psutil.NoSuchProcess):
                guard = psutil.Process(self._guard.pid)
                # The guard lowers its priority just before it starts the child.
                while not guard.children() and self.status is None:
                    time.sleep(0.01)
                for process in (guard, *guard.children(recursive=True)):
                    with suppress(psutil.NoSuchProcess, ProcessLookupError):
                        for thread in process.threads():
                            os.setpriority(os.PRIO_PROCESS, thread.id, ours)
                            psutil.Process(thread.id).ionice(psutil.IOPRIO_CLASS_NONE)
        except (PermissionError, psutil.AccessDenied):
            return False
        finally:
            with suppress(OSError):
                Path(f"/proc/{self._guard.pid}/autogroup").write_text("0")
        return True

    def new_lines(self) -> list[str]:
        """Returns the lines that the child process has printed since the last call.

        One call reads a limited number of bytes, however much output is waiting.
        """
        ended = self.status is not None
        chunk = os.pread(self._output.fileno(), _READ_BYTES, self._position)
        self._advance(len(chunk))
        self._is_behind = len(chunk) == _READ_BYTES
        *lines, rest = _LINE_END.split(self._partial_line + chunk + (b"\n" if ended and not self._is_behind else b""))
        self._partial_line = rest[:_LONGEST_LINE]
        return [line[:_LONGEST_LINE].decode(errors="replace") for line in lines if line.strip()]

    def ticks(self, seconds: float = 0.05) -> Iterator[list[str]]:
        """Yields the child process's new output lines every `seconds`, until it has ended and all lines are read."""
        while True:
            with suppress(subprocess.TimeoutExpired):
                self._guard.wait(0 if self._is_behind else seconds)
            ended = self.status is not None
            yield self.new_lines()
            if ended and not self._is_behind:
                return

    def _advance(self, count: int) -> None:
        """Moves the read position in the child process's output forward by `count` bytes.

        If the output is in memory and not in a log, frees the part that has been read.
        """
        first, last = (place - place % _READ_BYTES for place in (self._position, self._position + count))
        self._position += count
        if last > first and not self._keeps_output:
            with (
                suppress(OSError, AttributeError),
                mmap.mmap(self._output.fileno(), last - first, offset=first) as read,
            ):
                read.madvise(mmap.MADV_REMOVE)


@contextmanager
def started(command: Command) -> Iterator[Child]:
    """Starts a command as a child process, and yields the `Child` through which to read its output and stop it.

    When the `with` block is left, the child and all its workers have ended.
    """
    with ExitStack() as stack:
        output = stack.enter_context(command.log.open("a+b") if command.log else _memory_file())
        stdin = stack.enter_context(_memory_file())
        stdin.write(command.stdin)
        stdin.seek(0)
        theirs, ours = os.pipe()
        stack.callback(os.close, ours)
        position = os.fstat(output.fileno()).st_size
        options: dict[str, object] = {"lifeline": theirs, "grace": command.grace, "nice": command.nice}
        options |= {"trains_in": command.trains_in and str(command.trains_in), "pipes": list(command.pipes)}
        try:
            guard = subprocess.Popen(
                [sys.executable, "-P", str(_GUARD), json.dumps(options), *command.argv],
                env={**os.environ, **command.env},
                cwd=command.cwd,
                stdin=stdin,
                stdout=output,
                stderr=output,
                pass_fds=(theirs, *command.locks, *command.pipes),
                start_new_session=True,
            )
        finally:
            os.close(theirs)
        try:
            yield Child(guard, ours, output, position, keeps_output=command.log is not None)
        finally:
            guard.terminate()
            if guard.wait() < 0:  # The guard itself was killed, and could not tidy up.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(guard.pid, signal.SIGKILL)


def _memory_file() -> IO[bytes]:
    """Returns a temporary file, in memory where possible, because the disk may be full."""
    return open(os.memfd_create("regraft"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def describe_status(status: int) -> str:
    """Returns an exit status in words, such as `was killed by SIGKILL`."""
    with suppress(ValueError):
        return f"was killed by {signal.Signals(status - 128).name}"
    return f"exited with status {status}"

"""The guard: a process between regraft and a child, which sees that no child or worker outlives regraft.

The guard runs as a script, in a process session of its own. It watches the lifeline, a pipe whose other end only
regraft holds, so it notices however regraft ends. It also copies the child's output and masks the secrets in it. So a
log that cannot be written, or a reader that has gone, never breaks the child.
"""

import ctypes
import json
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from regraft.core.masking import masked, secret_values

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LONGEST_LINE = 1 << 20
_SAVES_WATCHED = 8


def _prctl(option: int, value: int) -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _descendants() -> list[Any]:
    import psutil

    return psutil.Process().children(recursive=True)


def _ask_to_stop(ranks_only: bool) -> None:
    """Sends SIGTERM to this process's descendants, or with `ranks_only` just to a trainer's worker processes."""
    import psutil

    def walk(process: Any, wanted: Callable[[Any], bool], ends_walk: Callable[[Any], bool]) -> Iterator[Any]:
        with suppress(psutil.Error):
            for child in process.children():
                with suppress(psutil.Error):
                    if wanted(child):
                        yield child
                    if not ends_walk(child):
                        yield from walk(child, wanted, ends_walk)

    def is_rank(process: Any) -> bool:
        return "LOCAL_RANK" in process.environ()

    me = psutil.Process()
    if ranks_only:
        # The launcher is spared: torchrun would kill the ranks 30 s later, and deepspeed would just die. The ranks'
        # data loaders are spared too.
        chosen = list(walk(me, is_rank, is_rank)) or me.children()
    else:
        # The walk ends at another guard, which stops its own descendants.
        chosen = list(walk(me, lambda _: True, lambda process: __file__ in process.cmdline()))
    for process in chosen:
        with suppress(psutil.Error):
            process.terminate()


def _has_children() -> bool:
    """Reaps the child processes that have ended, and returns True if any child process is still running."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _kill_descendants() -> None:
    for process in _descendants():
        with suppress(Exception):
            process.kill()


class _Relay:
    """Copies the output of the guarded child process to this process's standard output, with secrets masked."""

    def __init__(self, source: int, argv: list[str]) -> None:
        self.source, self.open, self._held = source, True, b""
        self._secrets = secret_values(argv)

    def copy_some(self) -> None:
        chunk = os.read(self.source, 1 << 16)
        self.open, text = bool(chunk), self._held + chunk
        # Only whole lines are copied, so that no secret is cut in two.
        cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1 if chunk and len(text) < _LONGEST_LINE else len(text)
        text, self._held = text[:cut], text[cut:]
        with suppress(OSError):
            os.write(sys.stdout.fileno(), os.fsencode(masked(os.fsdecode(text), self._secrets)))


class _Grace:
    """The time that a child process is given to end, between being asked to stop and being killed.

    The period starts again for as long as the same checkpoint folder keeps changing, so that a save can finish.
    """

    def __init__(self, seconds: float, saves_in: str | None) -> None:
        self._seconds, self._saves_in = seconds, saves_in
        self._deadline, self._saves, self._growing = math.inf, dict[str, object](), set[str]()

    @property
    def has_begun(self) -> bool:
        return self._deadline < math.inf

    def begin(self) -> None:
        self._deadline, self._saves = time.monotonic() + self._seconds, self._snapshot()

    def end(self) -> None:
        self._deadline, self._saves_in = 0, None

    def is_over(self) -> bool:
        if time.monotonic() <= self._deadline:
            return False
        before = self._saves
        self.begin()
        changed = {name for name, state in self._saves.items() if state != before.get(name)}
        self._growing = changed & self._growing if self._growing else changed
        if not self._growing:
            self.end()
        return not self._growing

    def _snapshot(self) -> dict[str, object]:
        """Returns the sizes and times of the files in the newest checkpoint folders, by folder.

        Every layout numbers its checkpoint folders. Log folders have no number, so they are not watched.
        """
        saves: dict[str, object] = {}
        with suppress(OSError):
            numbered = Path(self._saves_in).glob("*[0-9]*/") if self._saves_in else ()
            for folder in sorted(numbered, key=os.path.getmtime)[-_SAVES_WATCHED:]:
                # If a file vanishes during the next line, this placeholder makes the folder count as changed.
                saves[folder.name] = object()
                saves[folder.name] = {
                    (status.st_size, status.st_mtime_ns) for status in map(os.lstat, folder.rglob("*"))
                }
        return saves


def main(
    argv: list[str], lifeline: int, grace: float, nice: int | None, trains_in: str | None, pipes: list[int]
) -> int:
    """Runs `argv` until it and all of its descendants have ended, and returns its exit status."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signals, signals_in = os.pipe()
    os.set_blocking(signals_in, False)
    signal.set_wakeup_fd(signals_in)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    if nice is not None:
        _lower_priority(nice)
    try:
        child = subprocess.Popen(
            argv,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=pipes,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        print(f"{argv[0]}: cannot be started: {error.strerror}")
        return 127
    assert child.stdout
    relay, watched = _Relay(child.stdout.fileno(), argv), [signals, lifeline]
    time_left = _Grace(grace, trains_in)
    while child.poll() is None:
        for ready in select.select([*watched, relay.source] if relay.open else watched, [], [], 0.2)[0]:
            if ready == relay.source:
                relay.copy_some()
                continue
            message = os.read(ready, 64)
            if ready == signals and set(message) == {signal.SIGCHLD}:
                continue
            if not message:
                watched.remove(lifeline)
            if not time_left.has_begun:
                time_left.begin()
                _ask_to_stop(ranks_only=trains_in is not None)
            if ready == lifeline and message:  # Any byte on the lifeline asks for a kill at once.
                time_left.end()
        if time_left.is_over():
            _kill_descendants()
    while _has_children():
        if not time_left.has_begun or time_left.is_over():
            _kill_descendants()
        if select.select([relay.source] if relay.open else [], [], [], 0.05)[0]:
            relay.copy_some()
    while relay.open and select.select([relay.source], [], [], 0)[0]:
        relay.copy_some()
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _lower_priority(nice: int) -> None:
    import psutil

    os.nice(nice)
    # Where each process session is a scheduling group, niceness counts only within the group. So the group's priority
    # is lowered too.
    with suppress(OSError), open("/proc/self/autogroup", "w") as autogroup:
        autogroup.write(str(nice))
    # If memory runs out, the kernel kills this child before the trainer.
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    with suppress(AttributeError, OSError, psutil.Error):
        psutil.Process().ionice(psutil.IOPRIO_CLASS_BE, 7)


if __name__ == "__main__":
    sys.exit(main(sys.argv[2:], **json.loads(sys.argv[1])))

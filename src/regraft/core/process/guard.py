"""Stands between regraft and a child, so that neither the child nor its workers outlive regraft.

Run as a script, in a session of its own. It watches a pipe whose other end only regraft holds, so it sees regraft's
end however that comes. It also copies the child's output, with secrets masked; a log that cannot be written, or a
reader that is gone, then never breaks the child.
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
    import psutil

    def walk(process: Any, wanted: Callable[[Any], bool], ends_walk: Callable[[Any], bool]) -> Iterator[Any]:
        with suppress(psutil.Error):
            for child in process.children():
                with suppress(psutil.Error):
                    yield from [child] * wanted(child)
                    yield from () if ends_walk(child) else walk(child, wanted, ends_walk)

    def is_rank(process: Any) -> bool:
        return "LOCAL_RANK" in process.environ()

    me = psutil.Process()
    if ranks_only:
        # Not their launcher: torchrun would kill them 30 s later, and deepspeed would just die. Nor their data loaders.
        chosen = list(walk(me, is_rank, is_rank)) or me.children()
    else:
        chosen = list(walk(me, lambda _: True, lambda process: __file__ in process.cmdline()))  # A guard does its own.
    for process in chosen:
        with suppress(psutil.Error):
            process.terminate()


def _has_children() -> bool:
    """Reaps the orphans that have ended."""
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
    def __init__(self, source: int, argv: list[str]) -> None:
        self.source, self.open, self._held = source, True, b""
        self._secrets = secret_values(argv)

    def copy_some(self) -> None:
        chunk = os.read(self.source, 1 << 16)
        self.open, text = bool(chunk), self._held + chunk
        # Whole lines only, so that no secret is cut in two.
        cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1 if chunk and len(text) < _LONGEST_LINE else len(text)
        text, self._held = text[:cut], text[cut:]
        with suppress(OSError):
            os.write(sys.stdout.fileno(), os.fsencode(masked(os.fsdecode(text), self._secrets)))


class _Grace:
    """The time from a request to stop until the kill. It starts again for as long as one and the same save grows."""

    def __init__(self, seconds: float, saves_in: str | None) -> None:
        self._seconds, self._saves_in = seconds, saves_in
        self._deadline, self._saves, self._growing = math.inf, dict[str, object](), set[str]()

    @property
    def has_begun(self) -> bool:
        return self._deadline < math.inf

    def begin(self) -> None:
        self._deadline, self._saves = time.monotonic() + self._seconds, self._look()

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

    def _look(self) -> dict[str, object]:
        """Every layout numbers its folders. Those of logs have no number."""
        saves: dict[str, object] = {}
        with suppress(OSError):
            numbered = Path(self._saves_in).glob("*[0-9]*/") if self._saves_in else ()
            for folder in sorted(numbered, key=os.path.getmtime)[-_SAVES_WATCHED:]:
                saves[folder.name] = object()  # It has changed if a file vanishes meanwhile.
                saves[folder.name] = {(each.st_size, each.st_mtime_ns) for each in map(os.lstat, folder.rglob("*"))}
        return saves


def main(
    argv: list[str], lifeline: int, grace: float, nice: int | None, trains_in: str | None, pipes: list[int]
) -> int:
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
            if ready == lifeline and message:  # Any byte means "now".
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
    # Where each session is a scheduling group, niceness counts only within it, so the group's is lowered too.
    with suppress(OSError), open("/proc/self/autogroup", "w") as autogroup:
        autogroup.write(str(nice))
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:  # If memory runs out, we go first.
        score.write("1000")
    with suppress(AttributeError, OSError, psutil.Error):
        psutil.Process().ionice(psutil.IOPRIO_CLASS_BE, 7)


if __name__ == "__main__":
    sys.exit(main(sys.argv[2:], **json.loads(sys.argv[1])))

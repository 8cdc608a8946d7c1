"""Stands between regraft and a child, so that neither the child nor its workers outlive regraft.

Run as a script, in a session of its own. It watches a pipe whose other end only regraft holds, so it sees regraft's
end however that comes. It also copies the child's output, with secrets masked; a log that cannot be written, or a
reader that is gone, then never breaks the child.
"""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from regraft.masking import masked, secret_values

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LONGEST_LINE = 1 << 20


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


def main(argv: list[str], lifeline: int, grace: float, nice: int | None, ranks_only: bool, pipes: list[int]) -> int:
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
    deadline = None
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
            if deadline is None:
                deadline = time.monotonic() + grace
                _ask_to_stop(ranks_only)
            if ready == lifeline and message:  # Any byte means "now".
                deadline = 0.0
        if deadline is not None and time.monotonic() > deadline:
            _kill_descendants()
    while _has_children():
        if deadline is None or time.monotonic() > deadline:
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

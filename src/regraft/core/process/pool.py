"""Runs one of regraft's functions in a child process, so that its memory goes back to the machine afterwards.

The child is `python -m regraft.core.process.pool FD`, on this machine or on a Ray node. It reads the call from stdin,
and answers through the pipe FD.
"""

import contextvars
import gc
import logging
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol, TypeVar

from regraft.core.errors import RegraftError, StoppedError, TransientError
from regraft.core.masking import masked, secret_values
from regraft.core.process.supervisor import Command, describe_status, started

_LINES_KEPT, _CHARACTERS_KEPT = 8, 2000

log = logging.getLogger("regraft.core.process.pool")
Result = TypeVar("Result")
Progress = Callable[[int, int], None]


class Nodes(Protocol):
    """A cluster of other machines. Each call runs on one of them."""

    size: int

    def call(self, subject: str, call: Callable[[], Result], stop: threading.Event) -> Result: ...


class Pool:
    """Runs functions in child processes for one run of a Prefect flow, and stops those processes when asked.

    If a call is made with `progress`, the called function is given a keyword argument of that name.
    """

    def __init__(self, python: str | None = None, nice: int = 0) -> None:
        self.stop = threading.Event()
        self.beside_trainer = threading.Event()  # While this is set, children run at a lower priority than the trainer.
        self._python, self._nice = python, nice
        self._count, self._count_changed = 0, threading.Condition()

    def call(
        self,
        subject: str,
        call: Callable[..., Result],
        progress: Progress | None = None,
        *,
        nodes: Nodes | None = None,
        may_restart: bool = True,
        in_our_python: bool = False,
    ) -> Result:
        """Runs `call` in a child process, and returns its result. `subject` names the work in messages.

        While a trainer runs, the child has a low CPU priority. When training ends, the child gets its normal priority
        back. If the system refuses to raise the priority and `may_restart` is true, the child is started again.
        """
        with self.counted():
            nice = self._nice if self.beside_trainer.is_set() else None
            if nodes:
                there = partial(call, progress=None) if progress else call
                local = partial(_call_on_a_node, subject, there, self._python, nice)
                return nodes.call(subject, local, self.stop)
            python = None if in_our_python else self._python
            child = partial(call_in_child, subject, call, self.stop, python=python, progress=progress)
            try:
                return child(nice=nice, while_set=self.beside_trainer, may_restart=may_restart)
            except _StuckAtLowPriorityError:
                log.info("%s: training has ended, so this work starts again at the normal priority", subject)
                return child()

    def call_here(self, call: Callable[..., Result], progress: Progress | None = None) -> Result:
        """Runs `call` in this process. If the pool is stopped, the call's next progress report raises StoppedError."""

        def check(done: int, total: int) -> None:
            self._raise_if_stopped()
            if progress:
                progress(done, total)

        with self.counted():
            return call(progress=check) if progress else call()

    @contextmanager
    def counted(self) -> Iterator[None]:
        """Counts the `with` block as work in progress, so that the pool's `close` waits until the block has ended."""
        with self._count_changed:
            self._raise_if_stopped()
            self._count += 1
        try:
            yield
        finally:
            with self._count_changed:
                self._count -= 1
                self._count_changed.notify_all()

    def close(self) -> None:
        """Stops every child process of the pool, and waits until all of them have ended."""
        self.stop.set()
        with self._count_changed:
            self._count_changed.wait_for(lambda: not self._count)

    def _raise_if_stopped(self) -> None:
        if self.stop.is_set():
            raise StoppedError("the run was stopped")


class InProcessPool(Pool):
    """A pool that makes every call in this process. Tests use it to avoid the cost of starting children."""

    def __init__(self, python: str | None = None, nice: int = 0) -> None:
        super().__init__(python, nice)
        self._one_at_a_time = threading.Lock()  # transformers sets torch's default dtype while it loads.

    def call(self, subject: str, call: Callable[..., Result], progress: Progress | None = None, **_: Any) -> Result:
        with self._one_at_a_time:
            as_sent: Callable[..., Result] = pickle.loads(pickle.dumps(call))
            return self.call_here(as_sent, progress)


class _StuckAtLowPriorityError(Exception):
    """A child process was stopped, to be started again, because its low CPU priority could not be raised."""


def _call_on_a_node(subject: str, call: Callable[[], Result], python: str | None, nice: int | None) -> Result:
    return call_in_child(subject, call, threading.Event(), python=python, nice=nice)


def call_in_child(
    subject: str,
    call: Callable[..., Result],
    stop: threading.Event,
    *,
    python: str | None = None,
    progress: Progress | None = None,
    nice: int | None = None,
    while_set: threading.Event | None = None,
    may_restart: bool = False,
    pipes: Sequence[int] = (),
) -> Result:
    """Runs `call`, which must pickle, in a child process, and returns its result.

    The child's log records are logged in this process, and its RegraftError is raised in this process. The child keeps
    its `nice` priority until `while_set` is cleared. It inherits the descriptors `pipes`.
    """
    if stop.is_set():
        raise StoppedError(f"{subject}: stopped")
    # On busy cores, OpenMP threads that spin while they wait for one another make scoring several times slower.
    env = {} if nice is None else {"OMP_WAIT_POLICY": "PASSIVE"}
    request, output, is_restarted = pickle.dumps((call, progress is not None)), deque[str](maxlen=_LINES_KEPT), False
    with _listening(progress) as (pipe, answer):
        argv = [python or sys.executable, "-P", "-m", "regraft.core.process.pool", str(pipe)]
        with started(Command(argv, env, stdin=request, nice=nice, pipes=[pipe, *pipes])) as child:
            for lines in child.ticks():
                output.extend(line[:_CHARACTERS_KEPT] for line in lines[-_LINES_KEPT:])
                if nice and while_set and not while_set.is_set():
                    nice, is_restarted = None, not child.restore_priority() and may_restart
                if stop.is_set() or is_restarted:
                    child.stop()
    if "result" in answer:
        result: Result = answer["result"]
        return result
    if stop.is_set():
        raise StoppedError(f"{subject}: stopped")
    if "error" in answer:
        raise answer["error"]
    if is_restarted:
        raise _StuckAtLowPriorityError
    assert child.status is not None
    message = "\n".join([f"{subject}: its process {describe_status(child.status)}.", *output])
    raise TransientError(message) if child.status > 128 else RegraftError(message)


@contextmanager
def _listening(progress: Progress | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Handles the log records, progress reports and result that a child process sends through a pipe.

    Yields the child's end of the pipe, and a dict that holds the child's result or error after the `with` block.
    """
    answer: dict[str, Any] = {}
    ours, theirs = os.pipe()

    def listen() -> None:
        secrets = secret_values()
        with open(ours, "rb") as pipe, suppress(EOFError, pickle.UnpicklingError):  # The child may die in mid-message.
            while True:
                match pickle.load(pipe):
                    case "log", name, level, text:
                        logging.getLogger(name).log(level, "%s", masked(text, secrets))
                    case "progress", done, total if progress:
                        progress(done, total)
                    case "error", error:
                        error.args = (masked(str(error), secrets),)
                        answer["error"] = error
                    case kind, value:
                        answer[kind] = value

    listener = threading.Thread(target=contextvars.copy_context().run, args=(listen,), daemon=True)
    listener.start()
    try:
        yield theirs, answer
    finally:
        os.close(theirs)
        listener.join()


class _ToParent(logging.Handler):
    """Sends a child's log records, progress and result to its parent."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        os.set_inheritable(descriptor, False)
        self._pipe, self._sending = open(descriptor, "wb"), threading.Lock()  # noqa: SIM115  It stays open until exit.

    def send(self, *message: object) -> None:
        content = pickle.dumps(message)
        # If the parent has gone, the guard is about to end this process.
        with self._sending, suppress(BrokenPipeError):
            self._pipe.write(content)
            self._pipe.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", record.name, record.levelno, record.getMessage())


def _serve(parent: _ToParent) -> None:
    gc.set_threshold(50_000)  # Collecting less often shortens the imports.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.getLogger("regraft").addHandler(parent)
    logging.getLogger("regraft").setLevel(logging.INFO)
    try:
        call, has_progress = pickle.load(sys.stdin.buffer)
        parent.send("result", call(progress=partial(parent.send, "progress")) if has_progress else call())
    except RegraftError as error:
        parent.send("error", error)
    except MemoryError:
        parent.send(
            "error", TransientError("the machine ran out of memory. Free some memory, and run the command again.")
        )
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGTERM)


if __name__ == "__main__":
    _serve(_ToParent(int(sys.argv[1])))
    gc.freeze()  # Skips the garbage collection at exit, which would free nothing that matters.

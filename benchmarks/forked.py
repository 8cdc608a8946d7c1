"""A `regraft` command in a process of its own, forked from one that has already imported Prefect."""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress

from regraft.cli import main
from tests.support.commands import Started, wait_until

_POLLING = threading.Lock()  # Starting one process polls all the others, whichever thread they belong to.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["tests.support.models", "regraft.cli.merge", "regraft.flows.merge", "prefect.flow_engine"]
)


def _run(arguments, env, output):
    os.environ.update(env)
    with open(output, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(main(arguments))


class _AsPopen:
    def __init__(self, process):
        self._process = process

    def poll(self):
        with _POLLING:
            return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        wait_until(lambda: self.poll() is not None, timeout or 60)

    def send_signal(self, number):
        with suppress(ProcessLookupError):
            if self.poll() is None:
                os.kill(self._process.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class Forked(Started):
    def _launch(self, argv, env, cwd):
        process = _CONTEXT.Process(target=_run, args=(argv[1:], env, f"/proc/{os.getpid()}/fd/{self._output.fileno()}"))
        with _POLLING:
            process.start()
        return _AsPopen(process)

"""Runs commands as a user does, and notices any process that they leave behind."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from regraft.core.process.ports import free_port
from tests.support.direct import REPOSITORY as REPOSITORY
from tests.support.direct import shared

BIN = Path(sys.executable).parent
_MARK = "STARTED_BY_TEST"


def wait_until(condition, seconds=180, interval=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(interval)
    return result


class Started:
    """A command in the background. Its descendants are known by a variable that they inherit."""

    def __init__(self, program, *arguments, env=None, cwd=None):
        self._mark, self._output = uuid.uuid4().hex, tempfile.TemporaryFile()  # noqa: SIM115
        env = {name: str(value) for name, value in {**os.environ, **(env or {}), _MARK: self._mark}.items()}
        self.process = self._launch([str(BIN / program), *map(str, arguments)], env, cwd)

    def _launch(self, argv, env, cwd):
        return subprocess.Popen(
            argv, stdout=self._output, stderr=self._output, env=env, cwd=cwd, start_new_session=True
        )

    @property
    def output(self):
        return os.pread(self._output.fileno(), 1 << 26, 0).decode(errors="replace")

    def processes(self, having=""):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark and having in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def wait_until(self, condition, **options):
        def has_happened():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, self.output
            return result

        return wait_until(has_happened, **options)

    def wait_for(self, text, times=1):
        self.wait_until(lambda: self.output.count(text) >= times)

    def finish(self, status=0, *, linger=2):
        """The output. `linger` is how long its descendants may outlive it."""
        try:
            self.process.wait(400)
            assert status is None or self.process.returncode == status, self.output
            wait_until(lambda: not self.processes(), linger)
        finally:
            self.kill_all()
        return self.output

    def kill_all(self):
        processes = self.processes()
        for process in list(processes):  # One that sets its own title, as Ray's do, hides its variables.
            with suppress(psutil.Error):
                processes += process.children(recursive=True)
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()


def at_every_change(fault, *arguments, stride=1):
    """Runs a regraft command again and again, with the fault `stride` changes later each time. Yields each result."""
    for change in itertools.count(1, stride):
        status, output = shared().run(*arguments, fault=fault, at=change)
        if status is None:
            assert change > 5, output
            return
        yield subprocess.CompletedProcess(arguments, status, stderr=output)


def repeated_lines(output):
    return [line for line, times in Counter(output.splitlines()).items() if line and times > 1]


def two_ranks(script, *arguments, env=None):
    launch = ["--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    return Started("torchrun", *launch, script, *arguments, env={"GLOO_SOCKET_IFNAME": "lo", **(env or {})})


def sabotage(tmp_path, **plan):
    return {"SABOTAGE": json.dumps({"marks": str(tmp_path), **plan})}

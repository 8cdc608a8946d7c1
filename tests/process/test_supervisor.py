import os
import signal
import sys
import threading
from functools import partial

import psutil
import pytest

from regraft.errors import TransientError
from regraft.process.pool import call_in_child
from regraft.process.supervisor import Command, started

STUBBORN = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    os.setsid()
    print(os.getpid(), flush=True)
time.sleep(600)
"""


def python(code, **options):
    return Command([sys.executable, "-c", code], **options)


def test_a_worker_that_ignores_sigterm_in_its_own_session_is_ended():
    with started(python(STUBBORN, grace=0.2)) as child:
        worker = int(next(lines for lines in child.ticks() if lines)[0])
    assert not psutil.pid_exists(worker)


def test_no_child_outlives_a_parent_that_is_killed(start):
    parent = start(
        "python",
        "-c",
        "import sys\nfrom regraft.process.supervisor import *\n"
        "with started(Command([sys.executable, '-c', sys.argv[1]], grace=0.2)) as child:\n"
        "    for lines in child.ticks(): print('started' * len(lines), flush=True)",
        STUBBORN,
    )
    parent.wait_for("started")
    assert len(parent.processes()) == 4
    parent.process.kill()
    parent.finish(-signal.SIGKILL, linger=20)


def test_secrets_are_masked_in_the_log(tmp_path):
    code = "import os; print('key', os.environ['WANDB_API_KEY']); raise SystemExit(7)"
    with started(python(code, env={"WANDB_API_KEY": "0123456789abcdef"}, log=tmp_path / "log")) as child:
        assert [line for lines in child.ticks() for line in lines] == ["key ***"]
    assert (tmp_path / "log").read_text() == "key ***\n"
    assert child.status == 7


def test_a_background_call_has_the_priority_that_is_set():
    assert call_in_child("graft", partial(os.nice, 0), threading.Event(), nice=7) == os.nice(0) + 7


def test_a_killed_child_is_a_transient_error():
    with pytest.raises(TransientError, match="graft: its process was killed by SIGKILL"):
        call_in_child("graft", partial(signal.raise_signal, signal.SIGKILL), threading.Event())

import os
import signal
import sys
import threading
import tracemalloc
from collections import deque
from functools import partial

import psutil
import pytest

from regraft.core.errors import InputError, TransientError
from regraft.core.process.pool import Pool, call_in_child
from regraft.core.process.supervisor import Command, started
from tests.support.commands import wait_until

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
        "import sys\nfrom regraft.core.process.supervisor import *\n"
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
    with pytest.raises(TransientError, match=r"graft.*SIGKILL"):
        call_in_child("graft", partial(signal.raise_signal, signal.SIGKILL), threading.Event())


def in_child(code, **names):
    return partial(exec, code, names)


def test_what_a_child_prints_is_never_taken_for_its_answer_and_its_log_is_masked(monkeypatch, caplog):
    monkeypatch.setenv("HF_TOKEN_WRITE", "0123456789")
    code = """
import logging, pickle, sys
from regraft.core.errors import InputError
sys.stdout.buffer.write(pickle.dumps(("result", "forged")))
logging.getLogger("regraft.anything").warning("using 0123456789")
raise InputError("0123456789 is refused")
"""
    with pytest.raises(InputError, match=r"^\*\*\* is refused"):
        Pool().call("graft", in_child(code))
    assert caplog.messages == ["using ***"]


@pytest.mark.parametrize("end", ["", "\r"])
def test_a_flood_of_output_takes_no_memory(end):
    tracemalloc.start()
    with started(python(f"for _ in range(20_000): print('x' * 2000, end={end!r})\nprint('\\nlast')")) as child:
        last = deque((line for lines in child.ticks() for line in lines), maxlen=1)
        held = os.fstat(child._output.fileno()).st_blocks * 512
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert last.pop() == "last"
    assert max(peak, held) < 3e6


@pytest.mark.parametrize("may_raise", [True, False])
def test_a_child_yields_only_while_the_trainer_runs(tmp_path, monkeypatch, may_raise):
    def refuse(*_):
        raise PermissionError

    if not may_raise:
        monkeypatch.setattr(os, "setpriority", refuse)
    pool, seen = Pool(nice=5), tmp_path / "seen"
    pool.beside_trainer.set()
    threading.Thread(
        target=lambda: wait_until((seen / "5").exists) and pool.beside_trainer.clear(), daemon=True
    ).start()
    code = """
import os, time
while more := os.nice(0) - ours:
    (seen / str(more)).mkdir(parents=True, exist_ok=True)
    time.sleep(0.01)
"""
    pool.call("evaluate", in_child(code, seen=seen, ours=os.nice(0)))
    assert os.listdir(seen) == ["5"]

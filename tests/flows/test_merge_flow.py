import json
import os
import re
import signal
import sqlite3
import sys
from contextlib import closing

import pytest

from regraft import verify_output
from regraft.core.process.ports import free_port
from tests.support import api
from tests.support.commands import wait_until
from tests.support.models import build, load_whole, save, snapshot


@pytest.fixture
def interpreter(tmp_path):
    """A PYTHON_BIN whose first child that grafts runs a shell command first."""

    def make(command):
        path = tmp_path / "python"
        first = f'[ "$2" = -m ] && mkdir "{tmp_path}/met" 2>/dev/null && {command}'
        path.write_text(f'#!/bin/sh\n{first}\nexec "{sys.executable}" "$@"\n')
        path.chmod(0o755)
        return path

    return make


@pytest.mark.full
def test_the_old_scripts_command_line_works_on_the_embedded_server(start, root, family, tmp_path):
    variables = {"LR_DIR": "residual", "ROOT": "run", "WATCH": 1, "SAVE_DTYPE": " FP16 ", "POLL_SECONDS": 0.2}
    variables |= {"IDLE_LIMIT_SECONDS": 1, "DROP_CACHES": 1, "RUNPOD_POD_ID": "pod", "PREFECT_HOME": tmp_path / "home"}
    variables |= {"ALL_PROXY": f"socks5://127.0.0.1:{free_port()}"}
    before = snapshot(root)
    output = start("regraft", "merge", env=variables, cwd=tmp_path).finish()
    assert str(load_whole(root / "checkpoint-9/residued").dtype) == "torch.float16"
    assert before.items() <= snapshot(root).items()
    for said in ("using LR_DIR=residual", "nothing will be deleted", "would free", "the pod goes on running"):
        assert said in output
    assert "Traceback" not in output
    *events, summary, place, command = output.splitlines()
    assert summary.startswith("checkpoints: 3 grafted;")
    assert place == f"The model is in {root}/checkpoint-100/residued"
    assert command == f"Try it: regraft chat {root}/checkpoint-100/residued"
    events = [line for line in events if "%" not in line]  # On a busy machine, a graft shows its progress.
    assert [line.split()[2].rstrip(",") for line in events if "checkpoint-9" in line] == ["grafted", "verified"]
    assert not re.search("Task run|Flow run|prefect", output, re.IGNORECASE)
    with closing(sqlite3.connect(tmp_path / "home/prefect.db")) as database:
        assert database.execute("select count(*) from task_run where state_type = 'COMPLETED'").fetchone() == (7,)


def test_one_bad_checkpoint_fails_the_flow_and_stops_no_other(flow, server, root, family, states):
    save(build(hidden_size=64), root / "checkpoint-9")
    before = snapshot(root / "checkpoint-9")
    output = flow("merge", root, "--base", family.base, "--instruct", family.instruct, env={"CLEANUP": 1}).finish(1)
    assert list(states(root).values()) == ["failed", "final", "grafted"]
    assert snapshot(root / "checkpoint-9") == before
    assert "Traceback" not in output

    run = api.flow_run(server, root)
    assert run["state_type"] == "FAILED"
    expected = {("graft checkpoint-9", "FAILED", 1), ("verify checkpoint-100", "COMPLETED", 1)}
    wait_until(
        lambda: expected <= {(t["name"], t["state_type"], t["run_count"]) for t in api.task_runs(server, run)}, 30
    )
    rows = json.loads(api.artifacts(server, run, "table")[0]["data"])
    assert [(row["state"], row["freed"] != "0 B") for row in rows] == [
        ("failed", False),
        ("final", True),
        ("grafted", False),
    ]
    assert api.artifacts(server, run, "progress")[0]["data"] == 100
    assert "grafting 21 tensors" in api.log_text(server, run)
    wait_until(lambda: len(api.events(server, "regraft.checkpoint.grafted", root)) == 2, 30)
    wait_until(lambda: api.events(server, "regraft.graft.failed", root), 30)


def test_a_killed_child_is_retried_by_prefect_and_delays_no_other(flow, server, root, family, interpreter):
    variables = {"PYTHON_BIN": interpreter("kill -9 $$"), "RETRY_COOLDOWN_SECONDS": 3}
    output = flow("merge", root, "--residual", family.residual, env=variables).finish()
    assert "graft checkpoint-9 is tried again in 3 s" in output
    run = api.flow_run(server, root)
    wait_until(
        lambda: ("graft checkpoint-9", 2) in {(t["name"], t["run_count"]) for t in api.task_runs(server, run)}, 30
    )
    made = {name: (root / f"checkpoint-{name}/residued/regraft.json").stat().st_mtime for name in (9, 10)}
    assert made[10] < made[9]


def test_a_rerun_only_resolves_its_inputs_and_reads_no_weights(flow_here, server, merge, root, family):
    merge()
    for path in [*root.rglob("*.safetensors"), family.base / "model.safetensors"]:
        status = path.stat()
        path.write_bytes(bytes(status.st_size))  # Anything that read it would fail.
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    output = flow_here("merge", root, "--base", family.base, "--instruct", family.instruct, "--prefect-logs")
    assert re.findall("prefect: (Finished in state \\w+)", output) == ["Finished in state Completed"] * 2
    run = api.flow_run(server, root)
    assert [each["name"] for each in wait_until(lambda: api.task_runs(server, run))] == ["resolve inputs"]
    assert run["name"].startswith("run: ")


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_is_left_however_the_command_ends(start, root, family, interpreter, tmp_path, number):
    command = start(
        "regraft", "merge", root, "--residual", family.residual, env={"PYTHON_BIN": interpreter("sleep 600")}
    )
    command.wait_until((tmp_path / "met").exists)
    assert command.processes("uvicorn")
    command.process.send_signal(number)
    output = command.finish(*[-number if number == signal.SIGKILL else 3], linger=20 if number == signal.SIGKILL else 2)
    assert not re.search("Traceback|Crash", output)
    if number != signal.SIGKILL:
        assert output.splitlines()[-1].startswith("unfinished: stopped")
        with closing(sqlite3.connect(f"{os.environ['PREFECT_HOME']}/prefect.db")) as database:
            (state,) = database.execute("select state_type from flow_run where tags like ?", [f"%{root}%"]).fetchone()
        assert state == "CANCELLED"


def test_gpu_reset_spares_a_gpu_that_is_in_use(merge, gpus, tmp_path, monkeypatch):
    gpus({"total": 80, "busy": True}, {"total": 80})
    (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/calls"\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    merge(gpu_reset=True)
    assert set((tmp_path / "calls").read_text().splitlines()) == {"--gpu-reset -i GPU-11aabbcc"}


@pytest.mark.full
def test_with_no_server_a_notification_block_is_told_of_a_failure(start, root, family, webhook):
    save(build(hidden_size=64), root / "checkpoint-9")
    setting, received = webhook(PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS=180)
    output = start("regraft", "merge", root, "--residual", family.residual, setting).finish(1)
    assert [message["subject"] for message in received] == [f"regraft merge failed: {root}"]
    assert "checkpoint-9" in received[0]["body"]
    assert "secret-path" not in output
    verify_output(root / "checkpoint-10/residued")


@pytest.mark.full
def test_when_the_server_dies_the_merge_finishes_and_the_command_ends(start, root, family, interpreter, tmp_path):
    waiting = interpreter(f'until [ -e "{tmp_path}/go" ]; do sleep 0.1; done')
    command = start("regraft", "merge", root, "--residual", family.residual, env={"PYTHON_BIN": waiting})
    command.wait_until((tmp_path / "met").exists)
    for process in command.processes("uvicorn"):
        process.kill()
    (tmp_path / "go").touch()
    output = command.finish()
    assert "Prefect's server does not answer" in output
    assert "3 grafted" in output
    assert "Traceback" not in output

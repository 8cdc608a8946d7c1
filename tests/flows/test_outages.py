"""What goes wrong around a real flow, and what ROOT remembers between commands."""

import errno
import json
import shutil
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from prefect.settings import PREFECT_API_URL, PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from regraft import verify_output
from regraft.run.retention import checks
from regraft.stages.graft.stage import Graft
from regraft.stages.graft.verify import Verify
from tests.support import api
from tests.support.commands import Started, wait_until
from tests.support.models import add_checkpoint, edit_json

NO_COOLDOWN = "--set=merge.retry_cooldown_seconds=0.6"


@pytest.fixture
def pair(family):
    return ["--base", family.base, "--instruct", family.instruct]


@pytest.fixture
def before(monkeypatch):
    """Has something happen just before a stage's first action."""

    def arrange(stage, happening):
        run, pending = stage.run, [happening]

        def disturbed(*arguments):
            if pending:
                pending.pop()()
            return run(*arguments)

        monkeypatch.setattr(stage, "run", disturbed)

    return arrange


def task_run(server, root, name, state):
    run = api.flow_run(server, root)
    return wait_until(
        lambda: [each for each in api.task_runs(server, run) if (each["name"], each["state_type"]) == (name, state)], 60
    )[0]


@pytest.mark.parametrize(("stage", "leaves_mount_point"), [(Verify, False), (Graft, True)])
def test_a_short_outage_of_the_instruct_model_ends_nothing(
    flow_here, server, root, family, pair, before, states, stage, leaves_mount_point
):
    away = family.instruct.with_name("away")

    def outage():
        family.instruct.rename(away)
        if leaves_mount_point:
            family.instruct.mkdir()
        threading.Timer(1, away.rename, [family.instruct]).start()

    before(stage, outage)
    assert "is tried again" in flow_here("merge", root, *pair, "--cleanup", NO_COOLDOWN, "--set=merge.retries=5")
    assert list(states(root).values()) == ["final", "final", "grafted"]
    assert task_run(server, root, "scan", "COMPLETED")["run_count"] > 1


@pytest.mark.parametrize(("retries", "status", "state"), [(1, 0, "COMPLETED"), (0, 1, "FAILED")])
def test_an_io_error_in_a_clean_up_is_retried_by_prefect_or_fails_its_task(
    flow_here, server, root, pair, monkeypatch, retries, status, state
):
    faults, sync = [OSError(errno.EIO, "Input/output error")], checks.sync

    def failing_once(path):
        if faults:
            raise faults.pop()
        sync(path)

    monkeypatch.setattr(checks, "sync", failing_once)
    flow_here("merge", root, *pair, "--cleanup", NO_COOLDOWN, f"--set=merge.retries={retries}", status=status)
    assert task_run(server, root, "clean up checkpoint-9", state)["run_count"] == retries + 1
    assert [(root / f"checkpoint-{step}/optimizer.pt").exists() for step in (9, 10)] == [bool(status), False]


@pytest.mark.parametrize("step", [9, 10], ids=["as its graft starts", "while it waits"])
def test_a_checkpoint_that_is_rotated_away_is_reported_once_and_not_retried(
    flow_here, server, root, pair, before, step
):
    before(Graft, lambda: shutil.rmtree(root / f"checkpoint-{step}"))
    output = flow_here("merge", root, *pair, status=1)
    assert output.count(f"graft checkpoint-{step} failed") == 1
    assert "it vanished" in output.splitlines()[-1]
    assert "lock" not in output
    assert task_run(server, root, f"graft checkpoint-{step}", "FAILED")["run_count"] == 1


def test_a_schedule_that_an_overloaded_server_refuses_fails_with_one_sentence(cli, root, pair):
    class Overloaded(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path.endswith("/health") else 503)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Overloaded) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/api"
        with temporary_settings({PREFECT_API_URL: url, PREFECT_CLIENT_MAX_RETRIES: 0}):
            output = cli("schedule", root, *pair, status=1)
        server.shutdown()
    assert "(status 503). See its log" in output


def test_a_watch_says_so_if_it_never_saw_the_last_step(flow_here, root, pair):
    watch = ["merge", root, *pair, "--watch", "--set=merge.idle_limit_seconds=0.1"]
    edit_json(root / "checkpoint-100/trainer_state.json", max_steps=200)
    assert "last step was never seen" in flow_here(*watch)
    edit_json(root / "checkpoint-100/trainer_state.json", max_steps=100)
    assert "last step" not in flow_here(*watch)


def test_root_remembers_the_last_merges_inputs_and_never_its_consent(flow_here, root, family, pair, states):
    flow_here("merge", root, *pair, "--scale=0.5", "--cleanup", "--redo-final")
    assert list(states(root).values()) == ["final", "final", "grafted"]
    newest = add_checkpoint(root, family, 200) / "residued"
    output = flow_here("merge", root)
    assert f"as in the last merge: base {family.base}, instruct {family.instruct}, scale 0.5" in output
    assert "this run grafted 1 and freed 0 B" in output
    assert verify_output(newest).options.scale == 0.5
    stored = json.loads((root / ".regraft/merge.json").read_text())
    assert (stored["format_version"], [*stored["settings"]]) == (2, ["model", "graft"])

    assert "last merge" not in flow_here("merge", root, *pair)
    assert verify_output(newest).options.scale == 1
    edit_json(root / ".regraft/merge.json", format_version=3)
    assert "Upgrade it" in flow_here("status", root, status=1)


@pytest.fixture
def script(config, family, tmp_path):
    """A run whose trainer prints its arguments, waits for the file `go`, talks on, and saves."""
    add_checkpoint(tmp_path / "saves", family, 1, max_steps=1)
    (tmp_path / "train.py").write_text(
        "import os, shutil, sys, time\n"
        "print('started with', *sys.argv[1:], os.environ.get('DB_PASS'))\n"
        "while not os.path.exists('go'): print('best loss: inf, at step 0'); time.sleep(0.1)\n"
        "shutil.copytree('saves/checkpoint-1', 'out/checkpoint-1')\n"
    )
    return lambda *settings: config("train.script=train.py", *settings)


@pytest.mark.full
def test_training_outlives_the_reader_of_its_output_and_its_terminal(script, server, tmp_path):
    class Piped(Started):
        def _launch(self, argv, env, cwd):
            return subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env)

    command = Piped("regraft", "run", script(), env={"PREFECT_API_URL": server})
    next(line for line in command.process.stdout if b"started with" in line)
    command.process.stdout.close()
    command.process.send_signal(signal.SIGHUP)
    log = next((tmp_path / "out/logs").iterdir())
    command.wait_until(lambda: log.read_text().count("best loss") > 10)
    (tmp_path / "go").touch()
    command.finish(0)
    verify_output(tmp_path / "out/checkpoint-1/residued")


def test_a_secret_in_a_scripts_arguments_reaches_the_script_and_nothing_else(
    flow_here, script, server, tmp_path, monkeypatch
):
    monkeypatch.setenv("DB_PASS", "hush-3-hush")
    (tmp_path / "go").touch()
    (tmp_path / "train.py").write_text((tmp_path / "train.py").read_text() + "open('got', 'w').write(str(sys.argv))")
    path = script('train.script_args=[--wandb_key, hush-1, --db, "postgresql://me:hush-2@host/db"]')
    output = flow_here("run", path, "--dry-run") + flow_here("run", path)
    assert (tmp_path / "got").read_text().count("hush") == 2
    assert "started with --wandb_key *** --db postgresql://me:***@host/db ***" in output
    run = api.flow_run(server, tmp_path / "out")
    stored = [each.read_text(errors="replace") for each in (tmp_path / "out").rglob("*") if each.is_file()]
    assert "hush" not in "".join([output, json.dumps(run), api.log_text(server, run), *stored])

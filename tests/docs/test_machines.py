"""The SkyPilot task and the Slurm script in configs/launchers. Nothing is launched, and no cloud is contacted."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest
import yaml

from regraft.cli.parser import parse
from regraft.flows.config import assignment, load_run_config
from tests.support.commands import REPOSITORY

pytestmark = pytest.mark.full

TASK = REPOSITORY / "configs/launchers/skypilot.yaml"
SCRIPT = REPOSITORY / "configs/launchers/slurm.sbatch"
CONFIG = REPOSITORY / "configs/documents-24gb.yaml"
SKYPILOT = REPOSITORY / ".venv/skypilot"
BUCKET = "s3://my-bucket/run-1"

# The values are filled in as `--env` and `--secret` do.
LOAD_TASK = """
import json, sys, sky, yaml
with open(sys.argv[1]) as file:
    config = yaml.safe_load(file)
secrets = [("AWS_ACCESS_KEY_ID", "made-up"), ("AWS_SECRET_ACCESS_KEY", "made-up")]
task = sky.Task.from_yaml_config(config, env_overrides=[("BUCKET", sys.argv[2])], secrets_overrides=secrets)
(resources,) = task.resources
print(json.dumps({"spot": resources.use_spot, "recovery": resources.job_recovery, "secrets": sorted(task.secrets)}))
"""

# It records its arguments and each SIGTERM. After one, it takes a moment to "save", and exits with 3.
STAND_IN_REGRAFT = """#!/bin/bash
printf '%s\\n' "$@" > arguments
[ -z "$EXIT_AT_ONCE" ] || exit "$EXIT_AT_ONCE"
trap 'echo TERM >> signals' TERM
sleep 0.3  # The script sets its traps meanwhile.
echo ready
for _ in $(seq 200); do [ -e signals ] || sleep 0.05; done
sleep 0.3
exit 3
"""


def load_in_skypilot(path, home):
    if not SKYPILOT.is_dir():
        pytest.skip("SkyPilot is not installed: make .venv/skypilot")
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONPATH": str(SKYPILOT)}
    env["SKYPILOT_DISABLE_USAGE_COLLECTION"] = "1"
    command = [sys.executable, "-c", LOAD_TASK, path, BUCKET]
    return subprocess.run(command, env=env, cwd=home, capture_output=True, text=True, timeout=300)


def config_of(words):
    """Parses a `regraft run` command line, and returns a shipped config with that line's settings laid over it."""
    arguments = parse(words)
    assert arguments.command == "run"
    return load_run_config(CONFIG, map(assignment, arguments.assignments))


def test_skypilot_accepts_the_task(tmp_path):
    result = load_in_skypilot(TASK, tmp_path)
    assert result.returncode == 0, result.stderr
    task = json.loads(result.stdout.splitlines()[-1])
    assert task["spot"]
    assert task["recovery"]["max_restarts_on_errors"] == 3
    assert task["secrets"] == ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]


def test_skypilot_refuses_a_misspelt_key(tmp_path):
    (path := tmp_path / "misspelt.yaml").write_text(TASK.read_text().replace("use_spot:", "use_spott:"))
    result = load_in_skypilot(path, tmp_path)
    assert result.returncode != 0
    assert "use_spott" in result.stderr


def test_regraft_accepts_the_tasks_command():
    (line,) = re.findall(r"^regraft (.+)", yaml.safe_load(TASK.read_text())["run"], re.MULTILINE)
    config = config_of(shlex.split(line.replace("$BUCKET", BUCKET).replace("$HOME", "/home/me")))
    assert (config.publish.backup, config.publish.to) == (f"{BUCKET}/backup", f"{BUCKET}/models")
    assert config.output_dir == "/home/me/run"


def test_bash_accepts_the_slurm_script_and_the_tasks_scripts():
    task = yaml.safe_load(TASK.read_text())
    for text in (SCRIPT.read_text(), task["setup"], task["run"]):
        subprocess.run(["bash", "-n"], input=text, text=True, check=True)


@pytest.fixture
def job(tmp_path):
    """Starts the Slurm script in a process group of its own, with stand-ins for regraft and scontrol."""
    for name, text in (("regraft", STAND_IN_REGRAFT), ("scontrol", '#!/bin/bash\necho "$@" > scontrol-got\n')):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def start(**variables):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "42", **variables}
        command = ["bash", SCRIPT, CONFIG, "--set", "output_dir=/scratch/my run"]
        return subprocess.Popen(command, env=env, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True)

    return start


@pytest.mark.parametrize("status", [0, 1, 3])
def test_the_slurm_script_passes_on_its_arguments_and_regrafts_status(job, tmp_path, status):
    with job(EXIT_AT_ONCE=str(status)) as script:
        assert script.wait(30) == status
    assert config_of((tmp_path / "arguments").read_text().splitlines()).output_dir == "/scratch/my run"
    assert not (tmp_path / "scontrol-got").exists()


def test_before_the_time_limit_regraft_is_stopped_and_the_job_is_requeued(job, tmp_path):
    assert "#SBATCH --signal=B:USR1@" in SCRIPT.read_text()
    with job() as script:
        script.stdout.readline()
        script.send_signal(signal.SIGUSR1)
        assert script.wait(30) == 3
    assert (tmp_path / "signals").read_text() == "TERM\n"
    assert (tmp_path / "scontrol-got").read_text() == "requeue 42\n"


def test_a_cancelled_job_waits_for_regraft_and_is_not_requeued(job, tmp_path):
    with job() as script:
        script.stdout.readline()
        os.killpg(script.pid, signal.SIGTERM)
        assert script.wait(30) == 3
    assert (tmp_path / "signals").read_text() == "TERM\n"
    assert not (tmp_path / "scontrol-got").exists()

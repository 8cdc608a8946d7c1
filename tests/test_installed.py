"""regraft as a user gets it: in a new environment, with no extras, far from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from regraft import verify_output
from regraft.core.process.ports import free_port
from tests.support.commands import REPOSITORY

pytestmark = pytest.mark.full


@pytest.fixture(params=["wheel", "git"])
def installed(request, tmp_path):
    """The folder of its programs."""
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(
        REPOSITORY,
        source,
        symlinks=True,
        ignore=shutil.ignore_patterns(".venv*", "runs", ".git", ".*_cache", "__pycache__", "*.egg-info", "build"),
    )
    if request.param == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=source, check=True)  # From the sdist.
        requirement = next(source.glob("dist/*.whl"))
    else:
        for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
            subprocess.run(["git", *words], cwd=source, check=True)
        requirement = f"git+{source.as_uri()}"
    no_compiler = os.environ | {"CC": "false", "CXX": "false"}
    subprocess.run(
        [sys.executable, REPOSITORY / "scripts/make_environment.py", environment, requirement],
        env=no_compiler,
        check=True,
    )
    shutil.rmtree(source)
    yield environment / "bin"
    shutil.rmtree(environment)


def test_merge_run_and_up_work_without_deepspeed_or_a_compiler(installed, start, root, family, config, tmp_path):
    env = {"PATH": installed, "PREFECT_HOME": tmp_path / "prefect"}

    def command(program, *arguments, **variables):
        return start(installed / program, *arguments, env=env | variables, cwd=tmp_path)

    assert "No module named 'deepspeed'" in command("python", "-c", "import deepspeed").finish(1)
    command("regraft", "init").finish()
    command("regraft", "merge", root, "--base", family.base, "--instruct", family.instruct).finish()
    verify_output(root / "checkpoint-100/residued")
    command("regraft", "run", config("evaluate={quick: true}", "publish.to=./published")).finish()
    verify_output(tmp_path / "published/checkpoint-4")
    assert (tmp_path / "out/report.html").exists()

    up = command("regraft", "up", "--port", port := free_port())
    up.wait_for("ready.")
    parameters = ["-p", f"root={root}", "-p", f"residual={family.residual}", "--watch"]
    command(
        "prefect", "deployment", "run", "merge/default", *parameters, PREFECT_API_URL=f"http://127.0.0.1:{port}/api"
    ).finish()
    assert "residual" in verify_output(root / "checkpoint-100/residued").inputs
    up.process.terminate()
    up.finish(linger=20)

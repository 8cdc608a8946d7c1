"""regraft as a user gets it: in a new environment, with no extras, far from the checkout."""

import pytest

from regraft import verify_output
from regraft.core.process.ports import free_port

pytestmark = pytest.mark.full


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

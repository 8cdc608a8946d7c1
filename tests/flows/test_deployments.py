"""A real server and worker, as `regraft up` starts them."""

import json
import os
import re
import signal
import textwrap
from contextlib import suppress
from dataclasses import dataclass

import httpx
import pytest

from regraft import verify_output
from regraft.layouts.discovery import find_checkpoints
from regraft.process.ports import free_port
from regraft.rundir.markers import lock_in
from regraft.tasks.servers import api_url
from tests.support import api
from tests.support.browser import browser_page
from tests.support.commands import REPOSITORY, Started, wait_until
from tests.support.models import build, save

pytestmark = pytest.mark.xdist_group("deployments")


@dataclass
class Up:
    command: Started
    url: str

    def run(self, program, *arguments, **options):
        return Started(program, *arguments, env={"PREFECT_API_URL": self.url}, **options).finish()

    def start(self, deployment, *parameters):
        output = self.run("prefect", "deployment", "run", deployment, *(f"--param={each}" for each in parameters))
        return re.search(r"UUID: (\S+)", output)[1]

    def state(self, run_id):
        with suppress(httpx.TransportError):
            return api.post(self.url, "/flow_runs/filter", flow_runs={"id": {"any_": [run_id]}})[0]["state"]

    def end_of(self, run_id):
        ended = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")
        self.command.wait_until(lambda: (self.state(run_id) or {}).get("type") in ended, interval=0.3)
        return self.state(run_id)


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    port, home = free_port(), tmp_path_factory.mktemp("up")
    # A replaced script's variable must not reach a deployment's run.
    env = {"PREFECT_HOME": home, "PREFECT_WORKER_QUERY_SECONDS": 1, "CLEANUP": 1}
    command = Started("regraft", "up", "--port", port, env=env, cwd=home)
    try:
        command.wait_for("ready.")
        yield Up(command, api_url(port))
        command.process.send_signal(signal.SIGINT)
        command.finish()
    finally:
        command.kill_all()


def test_prefect_deploy_registers_the_four_deployments_with_the_cron_off(start, server):
    env = {"PREFECT_API_URL": server}
    start("prefect", "work-pool", "create", "regraft", "--type", "process", env=env).finish()
    start("prefect", "--no-prompt", "deploy", "--all", env=env, cwd=REPOSITORY).finish()
    deployments = api.post(server, "/deployments/filter")
    found = {(each["entrypoint"].split(":")[1], each["name"]): each for each in deployments}
    assert found.keys() == {("pipeline", "default"), ("train", "default"), ("merge", "default"), ("merge", "scheduled")}
    assert [each["active"] for each in found["merge", "scheduled"]["schedules"]] == [False]
    assert "TrainSettings" in found["pipeline", "default"]["parameter_openapi_schema"]["definitions"]


def test_a_deployment_run_merges_and_outlives_a_restart_of_the_server(up, root, family):
    with lock_in(root, "checkpoint-100", root):
        run = up.start("merge/default", f"root={root}", f"residual={family.residual}")
        up.command.wait_until((root / "checkpoint-10/residued").exists)
        for process in up.command.processes("server start"):
            process.kill()
        up.command.wait_for("is started again")
    assert up.end_of(run)["type"] == "COMPLETED"
    for checkpoint in find_checkpoints(root):
        verify_output(checkpoint.path / "residued")
        assert checkpoint.why_not_resumable is None


def test_a_relative_path_is_refused(up, family):
    state = up.end_of(up.start("merge/default", "root=run", f"residual={family.residual}"))
    assert state["type"] == "FAILED"
    assert "absolute path" in state["message"]


def test_a_scheduled_merge_runs_and_never_overlaps_itself(up, root, family):
    def completed():
        wanted = {
            "deployments": {"name": {"any_": ["scheduled"]}},
            "flow_runs": {"state": {"type": {"any_": ["COMPLETED"]}}},
        }
        return api.post(up.url, "/flow_runs/filter", **wanted)

    with lock_in(root, "scheduled-merge", root):
        up.run("regraft", "schedule", root, "--residual", family.residual, "--cleanup", "--cron", "* * * * * */15")
        up.command.wait_until(completed, interval=0.3)
        assert not list(root.glob("*/residued"))
    up.command.wait_until(lambda: not (root / "checkpoint-10/optimizer.pt").exists())
    assert any(run["auto_scheduled"] for run in completed())
    up.run("prefect", "deployment", "schedule", "pause", "--all")


def test_a_cancel_lets_the_trainer_save_and_ends_every_child(up, config, tmp_path):
    run = up.start(
        "pipeline/default", f"config={config('train.args.max_steps=1000000', 'train.args.save_steps=1000000')}"
    )
    up.command.wait_for("/1000000 loss")
    up.run("prefect", "flow-run", "cancel", run)
    assert up.end_of(run)["type"] == "CANCELLED"
    wait_until(lambda: not up.command.processes("regraft.training"), 60)
    (saved,) = find_checkpoints(tmp_path / "out")
    assert saved.why_not_resumable is None


@pytest.mark.full
def test_the_ui_shows_the_table_of_checkpoints(up, root, family):
    """SCREENSHOT=docs/ui.png keeps a picture of it."""
    if not (screenshot := os.environ.get("SCREENSHOT")):
        (root / "checkpoint-10").rename(root / "checkpoint-<b>10")
    pair = json.dumps({"model": {role: str(folder) for role, folder in family.pair.items()}})
    run = up.start("merge/default", f"root={root}", f"config={pair}", "cleanup=true")
    assert up.end_of(run)["type"] == "COMPLETED"
    (table,) = api.artifacts(up.url, {"id": run}, "table")
    with browser_page(1280, 480) as page:
        page.goto(f"{up.url.removesuffix('/api')}/v2/artifacts/artifact/{table['id']}")
        assert "final" in page.get_by_role("row").filter(has_text="checkpoint-9").inner_text()
        if screenshot:
            page.screenshot(path=screenshot)
        else:
            assert page.get_by_role("row").filter(has_text="checkpoint-<b>10").count() == 1


def test_the_documented_automation_pauses_the_schedule(up, root, family):
    page = (REPOSITORY / "docs/prefect.md").read_text()
    up.run("python", "-c", textwrap.dedent(re.search(r"^    from prefect import.*?\.create\(\)", page, re.M | re.S)[0]))
    save(build(hidden_size=64), root / "checkpoint-9")
    Started("regraft", "merge", root, "--residual", family.residual, env={"PREFECT_API_URL": up.url}).finish(1)
    wanted = {"name": {"any_": ["scheduled"]}}
    wait_until(lambda: api.post(up.url, "/deployments/filter", deployments=wanted)[0]["paused"], 60, 0.3)

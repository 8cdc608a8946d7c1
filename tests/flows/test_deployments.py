"""A real server and worker, as `regraft up` starts them."""

import json
import os
import re
import signal
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import httpx
import pytest
from prefect import get_client
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.settings import PREFECT_API_URL, temporary_settings

from regraft import verify_output
from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.core.process.ports import free_port
from regraft.run.locks import lock_in
from regraft.tasks import schedules
from regraft.tasks.servers import api_url
from tests.support import api
from tests.support.browser import browser_page
from tests.support.commands import REPOSITORY, Started, wait_until
from tests.support.models import add_checkpoint, build, save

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


@pytest.mark.full
def test_prefect_deploy_registers_the_deployments_with_the_cron_off(start, server):
    env = {"PREFECT_API_URL": server}
    start("prefect", "work-pool", "create", "regraft", "--type", "process", env=env).finish()
    start("prefect", "--no-prompt", "deploy", "--all", env=env, cwd=REPOSITORY).finish()
    deployments = api.post(server, "/deployments/filter")
    found = {(each["entrypoint"].split(":")[1], each["name"]): each for each in deployments}
    assert found.keys() == {(name, "default") for name in ("pipeline", "train", "merge", "tune")} | {
        ("merge", "scheduled")
    }
    assert [each["active"] for each in found["merge", "scheduled"]["schedules"]] == [False]
    assert "TrainSettings" in found["pipeline", "default"]["parameter_openapi_schema"]["definitions"]
    form = found["merge", "default"]["parameter_openapi_schema"]
    fields = sorted(form["properties"].values(), key=lambda each: each["position"])
    assert [each["title"] for each in fields[:5]] == ["root", "base", "instruct", "watch", "cleanup"]
    assert all(each["description"] for each in fields)
    assert not form.get("definitions")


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


@pytest.mark.full
def test_each_root_has_its_own_schedule_which_never_overlaps_itself(up, cli, root, family, tmp_path):
    def completed():
        wanted = {
            "deployments": {"name": {"any_": ["scheduled"]}},
            "flow_runs": {"state": {"type": {"any_": ["COMPLETED"]}}},
        }
        return api.post(up.url, "/flow_runs/filter", **wanted)

    other = add_checkpoint(tmp_path / "other", family, 1).parent
    add_checkpoint(other, family, 2)
    often = ["--cron", "* * * * * */15"]
    with temporary_settings({PREFECT_API_URL: up.url}):
        with lock_in(root, "scheduled-merge", root):
            cli("schedule", other, "--base", family.base, "--instruct", family.instruct, "--cron", "0 0 1 1 *")
            cli("schedule", root, "--residual", family.residual, "--cleanup", *often)
            up.command.wait_until(completed, interval=0.3)
            assert not list(root.glob("*/residued"))
        cli("schedule", other, "--base", family.base, "--instruct", family.instruct, *often)
        assert cli("schedule", "--list").count("*/15") == 2
        up.command.wait_until((other / "checkpoint-2/residued").exists)
        up.command.wait_until(lambda: not (root / "checkpoint-10/optimizer.pt").exists())
        assert (other / "checkpoint-1/optimizer.pt").exists()
        assert any(run["auto_scheduled"] for run in completed())
        cli("schedule", root, "--remove")
        assert [line.split()[0] for line in cli("schedule", "--list").splitlines()[1:]] == [str(other)]
        assert "has no schedule" in cli("schedule", root, "--remove", status=2)
        cli("schedule", other, "--remove")


def test_a_schedule_is_replaced_and_removed_by_either_of_its_folders(up, cli, root, family, tmp_path):
    given, out = ["--residual", family.residual, "--cron", "0 0 1 1 *"], tmp_path / "grafts"
    with temporary_settings({PREFECT_API_URL: up.url}):
        for first, second in ((root, out), (out, root)):
            cli("schedule", root, "--out", out, *given)
            cli("schedule", first, *given, "--out", out)
            assert len(schedules.listed()) == 1
            cli("schedule", second, "--remove")
            assert not schedules.listed()


def test_the_first_releases_schedule_stays_beside_a_new_one_which_takes_none_of_its_parameters(up, cli, root, family):
    with temporary_settings({PREFECT_API_URL: up.url}), get_client(sync_client=True) as client:
        theirs = {"root": "/earlier", "cleanup": True, "residual": "/residual", "scheduled": True}
        stored = {"parameters": theirs, "schedules": [{"schedule": {"cron": "0 0 1 1 *"}, "active": False}]}
        client.update_deployment(
            client.read_deployment_by_name(schedules.SCHEDULED).id, DeploymentUpdate.model_validate(stored)
        )
        cli("schedule", root, "--base", family.base, "--instruct", family.instruct, "--cron", "0 0 1 1 *")
        earlier, new = schedules.read()
        assert theirs.items() <= earlier.parameters.items()
        assert (earlier.active, new.parameters["cleanup"], new.parameters["residual"]) == (False, None, None)


@pytest.mark.full
def test_a_cancel_lets_the_trainer_save_and_ends_every_child(up, config, tmp_path):
    run = up.start(
        "pipeline/default", f"config={config('train.args.max_steps=1000000', 'train.args.save_steps=1000000')}"
    )
    up.command.wait_for("/1000000 loss")
    up.run("prefect", "flow-run", "cancel", run)
    assert up.end_of(run)["type"] == "CANCELLED"
    wait_until(lambda: not up.command.processes("regraft.train.builtin"), 60)
    (saved,) = find_checkpoints(tmp_path / "out")
    assert saved.why_not_resumable is None


@pytest.mark.full
def test_the_ui_shows_the_table_of_checkpoints(up, root, family):
    (root / "checkpoint-10").rename(root / "checkpoint-<b>10")
    pair = json.dumps({"model": {role: str(folder) for role, folder in family.pair.items()}})
    run = up.start("merge/default", f"root={root}", f"config={pair}", "cleanup=true")
    assert up.end_of(run)["type"] == "COMPLETED"
    (table,) = api.artifacts(up.url, {"id": run}, "table")
    with browser_page(1280, 480) as page:
        page.goto(f"{up.url.removesuffix('/api')}/v2/artifacts/artifact/{table['id']}")
        assert "final" in page.get_by_role("row").filter(has_text="checkpoint-9").inner_text()
        assert page.get_by_role("row").filter(has_text="checkpoint-<b>10").count() == 1


@pytest.mark.full
def test_the_ui_draws_the_edges_from_preflight_to_clean_up(up, config):
    """SCREENSHOT=docs/ui.png keeps a picture of it."""
    run = up.start("pipeline/default", f"config={config('retention={}')}")
    assert up.end_of(run)["type"] == "COMPLETED"
    wait_until(lambda: "preflight" in api.upstream_of(up.url, {"id": run}, "clean up checkpoint-2"))
    with browser_page(1500, 760) as page:
        with page.expect_response(lambda response: "graph-v2" in response.url and response.ok) as drawn:
            page.goto(f"{up.url.removesuffix('/api')}/v2/runs/flow-run/{run}")
        nodes = dict(drawn.value.json()["nodes"])
        page.locator("canvas").first.wait_for()
        assert page.get_by_text("out: ").count()
        if screenshot := os.environ.get("SCREENSHOT"):
            page.wait_for_timeout(3000)
            page.screenshot(path=screenshot, clip={"x": 256, "y": 80, "width": 1244, "height": 432})
    edges = {(node["label"], nodes[child["id"]]["label"]) for node in nodes.values() for child in node["children"]}
    chain = ["preflight", "resolve inputs", *(f"{stage} checkpoint-2" for stage in ("graft", "verify", "clean up"))]
    assert {*pairwise(chain), ("preflight", "train")} <= edges


@pytest.mark.full
def test_the_documented_automation_pauses_the_schedule(up, root, family):
    page = (REPOSITORY / "docs/prefect.md").read_text()
    up.run("python", "-c", textwrap.dedent(re.search(r"^    from prefect import.*?\.create\(\)", page, re.M | re.S)[0]))
    save(build(hidden_size=64), root / "checkpoint-9")
    Started("regraft", "merge", root, "--residual", family.residual, env={"PREFECT_API_URL": up.url}).finish(1)
    wanted = {"name": {"any_": ["scheduled"]}}
    wait_until(lambda: api.post(up.url, "/deployments/filter", deployments=wanted)[0]["paused"], 60, 0.3)

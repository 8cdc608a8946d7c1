"""Reads back what a Prefect server has recorded."""

import re

import httpx

from tests.support.commands import wait_until


def post(server, path, **body):
    def accepted():  # Under load, a server on SQLite answers 503.
        response = httpx.post(server + path, json=body, timeout=60, trust_env=False)
        return response.status_code != 503 and [response.raise_for_status().json()]

    return wait_until(accepted)[0]


def flow_run(server, output):
    """The run that printed `output`."""
    name = re.search(r"flow run '([\w-]+)'", output, re.IGNORECASE)[1]
    return post(server, "/flow_runs/filter", flow_runs={"name": {"any_": [name]}}, sort="START_TIME_DESC")[0]


def task_runs(server, run):
    return post(server, "/task_runs/filter", flow_runs={"id": {"any_": [run["id"]]}})


def artifacts(server, run, kind):
    found = post(server, "/artifacts/filter", artifacts={"flow_run_id": {"any_": [run["id"]]}}, sort="CREATED_DESC")
    return [artifact for artifact in found if artifact["type"] == kind]


def log_text(server, run):
    return "\n".join(
        line["message"] for line in post(server, "/logs/filter", logs={"flow_run_id": {"any_": [run["id"]]}})
    )


def events(server, name, folder):
    wanted = {"event": {"name": [name]}, "resource": {"id_prefix": [f"regraft.folder.{folder}"]}}
    return post(server, "/events/filter", filter=wanted)["events"]

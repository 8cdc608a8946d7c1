"""Reads back what a Prefect server has recorded."""

import httpx

from tests.support.commands import wait_until


def post(server, path, **body):
    def accepted():  # Under load, a server on SQLite answers 503.
        response = httpx.post(server + path, json=body, timeout=60, trust_env=False)
        return response.status_code != 503 and [response.raise_for_status().json()]

    return wait_until(accepted)[0]


def flow_run(server, root):
    """The latest in this folder."""
    tagged = {"tags": {"all_": [f"root:{root}"]}}
    return post(server, "/flow_runs/filter", flow_runs=tagged, sort="START_TIME_DESC")[0]


def upstream_of(server, run, name):
    """The names of all task runs from which edges lead to this one."""
    runs = {each["id"]: each for each in task_runs(server, run)}

    def above(task_run):
        direct = [runs[each["id"]] for each in task_run["task_inputs"].get("wait_for", ()) if each["id"] in runs]
        return {each["name"] for each in direct}.union(*map(above, direct))

    return set().union(*(above(each) for each in runs.values() if each["name"] == name))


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

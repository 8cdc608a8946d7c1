"""`regraft up` and `regraft schedule`."""

import logging
import time
from contextlib import ExitStack
from importlib.resources import files
from typing import Any

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from regraft.errors import RegraftError, UsageError
from regraft.process.ports import is_free
from regraft.process.supervisor import Command, describe_status, started
from regraft.tasks.embedded import require_server
from regraft.tasks.servers import PREFECT, api_url, client_env, full_command, serving

WORK_POOL = "regraft"
SCHEDULED = "merge/scheduled"
_WORKER_GRACE = 3600.0  # Each trainer has its own, shorter limit. The wait ends when the last has stopped.

log = logging.getLogger(__name__)


def serve(port: int) -> None:
    """A server on loopback, the deployments and a worker, until a signal. A server that dies is started again."""
    if not is_free(port):
        raise UsageError(f"port {port} is in use. Is `regraft up` running already? Else choose another with --port.")
    home = get_current_settings().home
    with temporary_settings({PREFECT_API_URL: api_url(port)}), ExitStack() as servers:
        server = servers.enter_context(serving(full_command(port), port, home))
        _register(port)
        argv = [*PREFECT, "--no-prompt", "worker", "start", "--pool", WORK_POOL, "--type", "process"]
        with started(Command(argv, client_env(port), grace=_WORKER_GRACE)) as worker:
            log.info("ready. The UI is at http://127.0.0.1:%d. In another terminal:", port)
            log.info("  export PREFECT_API_URL=%s", api_url(port))
            log.info("  prefect deployment run merge/default -p root=/abs/run -p residual=/abs/residual")
            for lines in worker.ticks(0.5):
                for line in lines:
                    log.info("%s", line)
                if server.status is not None:
                    log.warning("the server %s, and is started again", describe_status(server.status))
                    servers.close()
                    time.sleep(1)
                    server = servers.enter_context(serving(full_command(port), port, home))
        raise RegraftError(f"the worker {describe_status(worker.status or 0)}. Its last lines are above.")


def _register(port: int) -> None:
    before = _scheduled_deployment()
    _prefect(port, "work-pool", "create", WORK_POOL, "--type", "process", "--overwrite")
    _prefect(port, "deploy", "--all", "--prefect-file", str(files("regraft") / "prefect.yaml"))
    if before and before.parameters.get("root"):  # Deploying has undone `regraft schedule`.
        _update(before.id, before.parameters, [(each.schedule, each.active) for each in before.schedules])


def _prefect(port: int, *arguments: str) -> None:
    with started(Command([*PREFECT, "--no-prompt", *arguments], client_env(port))) as child:
        output = [line for lines in child.ticks() for line in lines]
    if child.status:
        raise RegraftError("\n".join([f"`prefect {' '.join(arguments)}` failed:", *output[-15:]]))


def schedule(parameters: dict[str, Any], cron: str) -> None:
    try:
        timetable = CronSchedule(cron=cron)
    except ValueError:
        raise UsageError(f"--cron {cron!r}: is no cron line. Every ten minutes is '*/10 * * * *'.") from None
    if not get_current_settings().api.url:
        raise UsageError("a schedule needs a server. Start `regraft up`, and set PREFECT_API_URL as it says.")
    require_server()
    deployment = _scheduled_deployment()
    if deployment is None:
        raise RegraftError(f"the server has no deployment {SCHEDULED}. `regraft up` registers it.")
    _update(deployment.id, parameters | {"scheduled": True}, [(timetable, True)])


def _scheduled_deployment() -> Any:
    with get_client(sync_client=True) as client:
        try:
            return client.read_deployment_by_name(SCHEDULED)
        except ObjectNotFound:
            return None


def _update(deployment_id: Any, parameters: dict[str, Any], schedules: list[tuple[Any, bool]]) -> None:
    listed = [{"schedule": timetable, "active": active} for timetable, active in schedules]
    with get_client(sync_client=True) as client:
        client.update_deployment(
            deployment_id, DeploymentUpdate.model_validate({"parameters": parameters, "schedules": listed})
        )

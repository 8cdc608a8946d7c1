"""`regraft up`: a Prefect server, the deployments and a worker."""

import logging
import time
from contextlib import ExitStack
from importlib.resources import files

from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from regraft.core.errors import RegraftError, UsageError
from regraft.core.process.ports import is_free
from regraft.core.process.supervisor import Command, describe_status, started
from regraft.tasks import schedules
from regraft.tasks.servers import PREFECT, api_url, client_env, full_command, serving, spare_loopback_from_proxies

WORK_POOL = "regraft"
_WORKER_GRACE = 3600.0  # Each trainer has its own, shorter limit. The wait ends when the last has stopped.

log = logging.getLogger(__name__)


def serve(port: int) -> None:
    """Runs a server on loopback, the deployments and a worker, until a signal. A server that dies is started again."""
    if not is_free(port):
        raise UsageError(f"port {port} is in use. Is `regraft up` running already? Else choose another with --port.")
    spare_loopback_from_proxies()
    home = get_current_settings().home
    with temporary_settings({PREFECT_API_URL: api_url(port)}), ExitStack() as servers:
        server = servers.enter_context(serving(full_command(port), port, home))
        _register(port)
        argv = [*PREFECT, "--no-prompt", "worker", "start", "--pool", WORK_POOL, "--type", "process"]
        with started(Command(argv, client_env(port), grace=_WORKER_GRACE)) as worker:
            log.info("ready. The UI is at http://127.0.0.1:%d. In another terminal:", port)
            log.info("  export PREFECT_API_URL=%s", api_url(port))
            log.info("  prefect deployment run merge/default -p root=/abs/run -p base=BASE -p instruct=INSTRUCT")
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
    before = schedules.read()
    _prefect(port, "work-pool", "create", WORK_POOL, "--type", "process", "--overwrite")
    _prefect(port, "deploy", "--all", "--prefect-file", str(files("regraft") / "prefect.yaml"))
    if before:  # Deploying has undone `regraft schedule`.
        schedules.write(before)


def _prefect(port: int, *arguments: str) -> None:
    with started(Command([*PREFECT, "--no-prompt", *arguments], client_env(port))) as child:
        output = [line for lines in child.ticks() for line in lines]
    if child.status:
        raise RegraftError("\n".join([f"`prefect {' '.join(arguments)}` failed:", *output[-15:]]))

"""Starts Prefect's servers as supervised children, so that none outlives regraft."""

import os
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from regraft.core.errors import RegraftError
from regraft.core.process.supervisor import Child, Command, started
from regraft.core.storage import locked

PREFECT = [sys.executable, "-P", "-m", "prefect"]
_QUIET = {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "DO_NOT_TRACK": "1"}
_START_SECONDS = 180


def api_url(port: int) -> str:
    return f"http://127.0.0.1:{port}/api"


def client_env(port: int) -> dict[str, str]:
    return {**_QUIET, "PREFECT_API_URL": api_url(port)}


def spare_loopback_from_proxies() -> None:
    others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", others]))


def embedded_command(port: int) -> Command:
    """Returns the command of a temporary server. Prefect's own temporary server would outlive a signal to the flow."""
    app = ["--factory", "prefect.server.api.server:create_app", "--host", "127.0.0.1", "--port", str(port)]
    env = {"PREFECT_UI_ENABLED": "0", "PREFECT__SERVER_EPHEMERAL": "1", "PREFECT__SERVER_FINAL": "1", **_QUIET}
    return Command([sys.executable, "-P", "-m", "uvicorn", *app, "--log-level", "error"], env, grace=5)


def full_command(port: int) -> Command:
    argv = [*PREFECT, "server", "start", "--host", "127.0.0.1", "--port", str(port)]
    return Command(argv, {**client_env(port), "PREFECT_UI_API_URL": "/api"})


@contextmanager
def serving(command: Command, port: int, home: Path, meanwhile: Callable[[], object] = lambda: None) -> Iterator[Child]:
    """Starts a Prefect server, and yields its process once it answers. `meanwhile` is called while it starts."""
    home.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # Two servers that migrate one new database at the same time trip over each other.
        with locked(home / "regraft-start.lock", home, wait=True):
            server = stack.enter_context(started(command))
            meanwhile()
            _wait_for(server, port)
        yield server


def _wait_for(server: Child, port: int) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _START_SECONDS
    while server.status is None and time.monotonic() < deadline:
        with suppress(OSError), direct.open(f"{api_url(port)}/health", timeout=5):
            return
        time.sleep(0.05)
    raise RegraftError(
        "\n".join(["Prefect's server did not start. Is PREFECT_HOME writable?", *server.new_lines()[-10:]])
    )

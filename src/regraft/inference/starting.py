"""Starts the server that `endpoint.start` names, waits until it answers, and stops it."""

import logging
import os
import shlex
import shutil
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from regraft.core.errors import InputError
from regraft.core.formatting import duration_text
from regraft.core.masking import masked
from regraft.core.process.supervisor import Command, describe_status, started
from regraft.inference.endpoint import Endpoint

_GRACE_SECONDS = 30
_QUOTED_CHARACTERS = 300

log = logging.getLogger(__name__)


def missing_program(settings: Endpoint) -> str | None:
    """Returns the name of the program that `start` runs, if this machine has no such program."""
    name = next((word for word in shlex.split(settings.start or "") if "=" not in word), None)
    if name is None or shutil.which(str(Path(settings.start_in or "", name)) if "/" in name else name, path=_path()):
        return None
    return name


@contextmanager
def running_server(settings: Endpoint, output: Path) -> Iterator[None]:
    """Runs the endpoint's server for as long as the `with` block does. What it prints goes to the file `output`."""
    assert settings.start
    if _answers(settings.url):
        raise InputError(
            f"{settings.url}: answers already, so the server of synthesize.endpoint.start cannot have that port. "
            "Stop the other server, choose another port, or remove synthesize.endpoint.start to use that one."
        )
    output.parent.mkdir(parents=True, exist_ok=True)
    log.info("starting the server: %s. Its output goes to %s", settings.start, output)
    folder, last = Path(settings.start_in) if settings.start_in else None, deque(["no output"], maxlen=1)
    # `env` takes any NAME=VALUE that comes before the program, as a shell would.
    command = Command(["env", *shlex.split(settings.start)], {"PATH": _path()}, folder, output, _GRACE_SECONDS)
    with started(command) as server:
        deadline = time.monotonic() + settings.start_seconds
        for lines in server.ticks(0.2):
            last += lines
            if server.status is None and _answers(settings.url):
                break
            if time.monotonic() > deadline:
                raise InputError(
                    f"{settings.url}: does not answer {duration_text(settings.start_seconds)} after its server was "
                    f"started. Check that the ports agree, and {output}, or raise synthesize.endpoint.start_seconds."
                )
        else:
            ended, said = describe_status(server.status or 0), masked(last[0].strip())[:_QUOTED_CHARACTERS]
            raise InputError(f"synthesize.endpoint.start: {ended} before it answered ({said}). See {output}.")
        yield
    log.info("the server is stopped")


def _path() -> str:
    """Returns PATH with the programs of regraft's own environment, which need not have been activated."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])


def _answers(url: str) -> bool:
    """True if a server is ready at the URL. One that is still loading its model answers with status 503."""
    import httpx

    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/models", trust_env=False).status_code != httpx.codes.SERVICE_UNAVAILABLE
    return False

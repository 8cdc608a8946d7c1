"""`regraft up`: starts a Prefect server, a worker and the deployments."""

from argparse import Namespace
from contextlib import suppress

from regraft.tasks.deployments import serve


def up(arguments: Namespace) -> None:
    with suppress(KeyboardInterrupt):  # Ctrl-C is the normal way to end this command.
        serve(arguments.port)

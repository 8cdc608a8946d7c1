"""up."""

from argparse import Namespace
from contextlib import suppress

from regraft.tasks.deployments import serve


def up(arguments: Namespace) -> None:
    with suppress(KeyboardInterrupt):  # It is the way to end this command.
        serve(arguments.port)

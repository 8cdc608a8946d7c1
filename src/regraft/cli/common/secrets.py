"""Loads Prefect Secret blocks for the commands that reach a destination without running a flow."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def secrets_from_blocks(secrets: dict[str, str]) -> Iterator[None]:
    """Sets the variables in `secrets` from their Secret blocks, for the length of the `with` block.

    With no secrets, Prefect is not imported and no server is started.
    """
    if not secrets:
        yield
        return
    from regraft.tasks.blocks import secrets_in_environment
    from regraft.tasks.embedded import some_server

    with some_server(), secrets_in_environment(secrets):
        yield

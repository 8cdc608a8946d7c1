"""The Prefect blocks that a config names: notifications, and secrets."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from regraft.core.errors import UsageError
from regraft.core.masking import SECRET_VARIABLES


def load_blocks(slugs: list[str]) -> list[Any]:
    """Loads the notification blocks.

    A flow does this first, so that a wrong name does not show only when the run ends.
    """
    if not slugs:
        return []
    import prefect.blocks.notifications  # noqa: F401  Registers the block types.
    from prefect.blocks.core import Block

    blocks = []
    for slug in slugs:
        try:
            blocks.append(Block.load(slug))
        except (ValueError, KeyError):
            raise UsageError(
                f"notify: there is no block {slug}. `prefect block ls` lists them, as type/name."
            ) from None
        if not hasattr(blocks[-1], "notify"):
            raise UsageError(f"notify: {slug} is not a notification block. Name one such as slack-webhook/NAME.")
    return blocks


@contextmanager
def secrets_in_environment(blocks: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables from Prefect Secret blocks until the `with` block ends.

    Storage and hub clients read their credentials from the environment, here and in child processes.
    """
    values = {variable: _secret(name.removeprefix("secret/")) for variable, name in blocks.items()}
    values |= {SECRET_VARIABLES: " ".join(blocks)} if blocks else {}
    before = {variable: os.environ[variable] for variable in values.keys() & os.environ.keys()}
    os.environ.update(values)
    try:
        yield
    finally:
        for variable in values:
            os.environ.pop(variable, None)
        os.environ.update(before)


def _secret(name: str) -> str:
    from prefect.blocks.system import Secret

    try:
        block: Any = Secret.load(name)
    except ValueError:
        raise UsageError(f"publish.secrets: there is no Secret block {name}. `prefect block ls` lists them.") from None
    return str(block.get())

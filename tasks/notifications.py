"""Tells the user that a run has ended, through Prefect's notification blocks. It needs no server."""

from typing import Any

from regraft.errors import UsageError


def load_blocks(slugs: list[str]) -> list[Any]:
    """At the start, so that a wrong name does not show only when the run ends."""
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

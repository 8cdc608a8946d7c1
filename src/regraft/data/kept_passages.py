"""Reads the file in which a run keeps the passages of its documents: a header, and then a passage on each line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regraft.core.errors import InputError, explaining_os_errors
from regraft.core.storage import refuse_later_format
from regraft.data.passages import Passage

FORMAT_VERSION = 1


def documents_behind(path: Path) -> str | None:
    """Returns the key of the documents that the file's passages were cut from, or None if there is no file."""
    return next(_rows(path), {}).get("documents") if path.exists() else None


def kept_passages(path: Path) -> Iterator[Passage]:
    try:
        yield from (Passage(**row) for row in _rows(path) if "text" in row)
    except TypeError:
        raise _damaged(path) from None


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    with explaining_os_errors(path), path.open("rb") as file:
        try:
            for row in map(json.loads, file):
                refuse_later_format(path, row.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
                yield row
        except (ValueError, AttributeError):
            raise _damaged(path) from None


def _damaged(path: Path) -> InputError:
    return InputError(f"{path}: is damaged. Delete it, and `regraft synthesize` cuts the documents again.")

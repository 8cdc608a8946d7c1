"""The small JSON files that regraft keeps at a destination."""

import json
from contextlib import suppress
from typing import TypeVar

from pydantic import BaseModel

from regraft.core.storage import json_bytes, refuse_later_format
from regraft.stages.destinations.store import Store
from regraft.stages.destinations.transfer import read_small


class JsonFile(BaseModel):
    format_version: int = 1  # The default of each kind of record is its latest version.

    def to_bytes(self) -> bytes:
        return json_bytes(self.model_dump())


Kind = TypeVar("Kind", bound=JsonFile)


def read_json_file(store: Store, name: str, kind: type[Kind]) -> Kind | None:
    """Reads a JSON file at a destination. Returns None if it is missing or damaged, as when its writer was killed."""
    raw = read_small(store, name)
    with suppress(ValueError, RecursionError, AttributeError):
        content = json.loads(raw or b"")
        refuse_later_format(
            f"{store.url}/{name}", content.get("format_version"), kind.model_fields["format_version"].default
        )
        return kind.model_validate(content)
    return None

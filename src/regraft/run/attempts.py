"""What the trainer was started with, and whether it finished.

ROOT/regraft-attempts.json describes each start for the user. The records hold what resuming needs.
"""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from regraft.checkpoints.layouts.places import trainers_folder
from regraft.core.errors import InputError
from regraft.core.storage import json_bytes, read_json, refuse_later_format, replace_file
from regraft.run.record import Entry

ATTEMPTS_FILE = "regraft-attempts.json"
FORMAT_VERSION = 1


class AttemptRecord(BaseModel):
    id: str
    started: str
    from_step: int
    versions: dict[str, str]
    hardware: str
    launch: str  # The strategy, the processes, the precision and the batch.
    fingerprints: dict[str, str]  # Of the base model and the data.
    settings: dict[str, Any]


class Launches(Entry):
    """The entry in the run's record that lists the settings with which training has been started."""

    key_in_record = "launches"

    batches: dict[str, str] = {}  # The batch in use, as JSON, by the key of the settings.


class Finished(Entry):
    """The entry in a checkpoint's record that says that training reached its end with this checkpoint."""

    key_in_record = "finished"

    settings: list[str] = []  # The keys of the settings that ended here.
    time_ns: int = 0


def read_attempts(root: Path) -> list[AttemptRecord]:
    if not (path := trainers_folder(root) / ATTEMPTS_FILE).is_file():
        return []
    content = read_json(path)
    refuse_later_format(path, content.get("format_version"), FORMAT_VERSION)
    try:
        return TypeAdapter(list[AttemptRecord]).validate_python(content.get("attempts"))
    except ValidationError:
        raise InputError(
            f"{path}: is damaged. Move it away; regraft then begins a new list of training's starts."
        ) from None


def write_attempts(root: Path, attempts: list[AttemptRecord]) -> None:
    content = {"format_version": FORMAT_VERSION, "attempts": [attempt.model_dump() for attempt in attempts]}
    replace_file(root / ATTEMPTS_FILE, json_bytes(content))


def leading_to(step: int | None, attempts: list[AttemptRecord]) -> list[AttemptRecord]:
    """Returns the starts of training that contributed to the checkpoint of `step`. None stands for the newest step."""
    kept: list[AttemptRecord] = []
    for attempt in reversed(attempts):
        if step is None or attempt.from_step < step:
            kept.insert(0, attempt)
            step = attempt.from_step
    return kept

"""ROOT/regraft-run.json: the settings of the run that was started here."""

from pathlib import Path
from typing import Any

from regraft.errors import InputError
from regraft.storage import json_bytes, read_json, refuse_later_format, replace_file

RUN_FILE = "regraft-run.json"
FORMAT_VERSION = 1


def read_run_settings(root: Path) -> dict[str, Any]:
    """Empty if no run was started here."""
    path = root / RUN_FILE
    if not path.is_file():
        return {}
    content = read_json(path)
    version, settings = content.get("format_version"), content.get("settings")
    refuse_later_format(path, version, FORMAT_VERSION)
    if version != FORMAT_VERSION or not isinstance(settings, dict):
        raise InputError(f"{path}: is damaged. Delete it; `regraft run` writes it again.")
    return settings


def write_run_settings(root: Path, settings: dict[str, Any]) -> None:
    replace_file(root / RUN_FILE, json_bytes({"format_version": FORMAT_VERSION, "settings": settings}))

"""The settings that ROOT remembers: those of the run that was started here, and the last merge's inputs."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from regraft.checkpoints.layouts.places import trainers_folder
from regraft.core.errors import InputError, LaterFormatError
from regraft.core.storage import json_bytes, read_json, refuse_later_format, replace_file
from regraft.graft.settings import GraftSettings, ModelSettings

RUN_FILE = "regraft-run.json"
MERGE_FILE = ".regraft/merge.json"
FORMAT_VERSION = 2  # Of both.
_OLD_DEFAULTS = {
    "retention.undo": "rounded",
    "export.gate": False,
    "tune.keep_gain": 0,
    "graft.search.metric": "domain_loss",
}
_REMOVED_KEYS = ("publish.hold_for_undo",)


def read_run_settings(root: Path) -> dict[str, Any]:
    """Empty if no run was started here."""
    return _read(trainers_folder(root) / RUN_FILE, "regraft run")


def write_run_settings(root: Path, settings: dict[str, Any]) -> None:
    (root / MERGE_FILE).unlink(missing_ok=True)  # The run's inputs are the newer ones.
    replace_file(root / RUN_FILE, _content(settings))


def read_merge_settings(root: Path) -> dict[str, Any]:
    """Only `model` and `graft`: consent to delete, redo or release is given anew each time."""
    settings = _read(root / MERGE_FILE, "regraft merge") or _read(trainers_folder(root) / MERGE_FILE, "regraft merge")
    return {key: value for key, value in settings.items() if key in ("model", "graft")}


def write_merge_settings(root: Path, model: ModelSettings, graft: GraftSettings) -> None:
    path = root / MERGE_FILE
    content = _content({"model": model.model_dump(mode="json"), "graft": graft.model_dump(mode="json")})
    try:
        read_merge_settings(root)
    except LaterFormatError:
        return
    except InputError:  # It is damaged, and this mends it.
        pass
    if not path.is_file() or path.read_bytes() != content:
        replace_file(path, content)


def _content(settings: dict[str, Any]) -> bytes:
    return json_bytes({"format_version": FORMAT_VERSION, "regraft": version("regraft"), "settings": settings})


def _read(path: Path, writer: str) -> dict[str, Any]:
    if not path.is_file():
        return {}
    content = read_json(path)
    written_as, settings = content.get("format_version"), content.get("settings")
    refuse_later_format(path, written_as, FORMAT_VERSION)
    if written_as not in (1, FORMAT_VERSION) or not isinstance(settings, dict):
        raise InputError(f"{path}: is damaged. Delete it; `{writer}` writes it again.")
    return _from_version_1(settings) if written_as == 1 else settings


def _from_version_1(settings: dict[str, Any]) -> dict[str, Any]:
    """Version 1 stored every key, so a default of that time looks like a choice. Today's default takes its place."""
    for name, old_default in _OLD_DEFAULTS.items():
        section, key = _section_of(settings, name)
        if key in section and section[key] == old_default:
            del section[key]
    for name in _REMOVED_KEYS:
        section, key = _section_of(settings, name)
        section.pop(key, None)
    return settings


def _section_of(settings: dict[str, Any], dotted_name: str) -> tuple[dict[str, Any], str]:
    *path, key = dotted_name.split(".")
    for name in path:
        settings = settings[name] if isinstance(settings.get(name), dict) else {}
    return settings, key

"""The settings stored in ROOT: those of the training run, and the inputs of the last `regraft merge`."""

import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

from regraft.checkpoints.layouts.places import trainers_folder
from regraft.core.errors import InputError, LaterFormatError
from regraft.core.storage import json_bytes, read_json, refuse_later_format, replace_file
from regraft.graft.settings import GraftSettings, ModelSettings
from regraft.run import migrate

RUN_FILE = "regraft-run.json"
MERGE_FILE = ".regraft/merge.json"
FORMAT_VERSION = 2  # Of both files.


def read_run_settings(root: Path) -> dict[str, Any]:
    """Returns the settings of the run that was started in ROOT. They are empty if none was."""
    return _read(trainers_folder(root) / RUN_FILE, "regraft run")


def was_trained_directly(root: Path) -> bool:
    """True if the run that was started in ROOT named the instruct model as its base."""
    model = read_run_settings(root).get("model") or {}
    base, instruct = (str(model.get(role) or "").partition("@")[0] for role in ("base", "instruct"))
    return bool(base) and os.path.realpath(base) == os.path.realpath(instruct)


def write_run_settings(root: Path, settings: dict[str, Any]) -> None:
    (root / MERGE_FILE).unlink(missing_ok=True)  # The run's inputs are newer than the last merge's.
    replace_file(root / RUN_FILE, _content(settings))


def read_merge_settings(root: Path) -> dict[str, Any]:
    """Returns the `model` and `graft` sections that the last `regraft merge` stored in ROOT.

    No other section is remembered, because consent to delete, redo or release must be given anew each time.
    """
    settings = _read(root / MERGE_FILE, "regraft merge") or _read(trainers_folder(root) / MERGE_FILE, "regraft merge")
    return {key: value for key, value in settings.items() if key in ("model", "graft")}


def write_merge_settings(root: Path, model: ModelSettings, graft: GraftSettings) -> None:
    path = root / MERGE_FILE
    content = _content({"model": model.model_dump(mode="json"), "graft": graft.model_dump(mode="json")})
    try:
        read_merge_settings(root)
    except LaterFormatError:
        return
    except InputError:  # The file is damaged, and writing it mends that.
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
    return migrate.settings_from_version_1(settings) if written_as == 1 else settings

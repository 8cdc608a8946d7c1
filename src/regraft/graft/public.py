"""Makes the versions of a graft's manifest, log and configs that are published, without this machine's paths.

The local graft keeps its real paths, which `regraft ungraft` needs. Only the manifest, the log and the config files can
differ from what is published, never the weights.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from regraft.checkpoints.layouts.model_files import LOG_FILE
from regraft.checkpoints.weights.blocks import record_of_bytes
from regraft.core import hub
from regraft.core.errors import DamagedOutputError
from regraft.core.storage import json_bytes, parse_json, read_small_file
from regraft.graft.manifest import MANIFEST, Manifest, Report

_START = r"(?:(?:~|\.\.?|file://)?/|[A-Za-z]:[\\/])"
# A folder's name may hold spaces, so a path is taken to run to the last slash of its line.
_PATH_IN_TEXT = re.compile(rf"(?<![\w.:/~<>-]){_START}(?=[^\s/])(?:.*[\\/])?\S*?(?=[.,:;)'\"\]]*(?:\s|$))")
_PATH_AS_VALUE = re.compile(rf"{_START}[^\n]+")
_NAMED_BY_ITS_STEP = re.compile(r"(checkpoint|global_step|step|iter|epoch)[-_]?\d+")
_WHERE_IT_WAS_LOADED_FROM = ("_name_or_path", "name_or_path")
# What a model reads or writes may look like a path, as `/think` does, and must stay as it is.
_MODELS_OWN_TEXT = re.compile(r"(^|_)(tokens?|tokens_decoder|template|prompts?|strings|id2label|label2id)$")


def public_files(graft: Path, manifest: Manifest) -> dict[str, bytes]:
    """Returns, by name, the content to publish for each of a graft's files from which local paths must be removed.

    Raises DamagedOutputError if a file that may hold a path does not match the manifest.
    """
    files = {}
    for name in filter(_may_hold_paths, manifest.files):
        if (content := _as_written(graft, manifest, name)) is None:
            raise DamagedOutputError(f"{graft / name}: is missing, or does not match {MANIFEST}. Make the graft again.")
        if (public := _public_content(name, content, manifest)) != content:
            files[name] = public
    records = manifest.files | {name: record_of_bytes(content) for name, content in files.items()}
    if (published := replace(public_manifest(manifest), files=records)) != manifest:
        files[MANIFEST] = published.to_bytes()
    return files


def files_published_differently(graft: Path, manifest: Manifest) -> list[str]:
    """Returns the names of a graft's files that cannot be restored from its published copy, which has no local paths.

    The manifest is always among them.
    """
    contents = {name: _as_written(graft, manifest, name) for name in manifest.files if _may_hold_paths(name)}
    return [MANIFEST] + [
        name
        for name, content in contents.items()
        if (graft / name).is_file() and (content is None or _public_content(name, content, manifest) != content)
    ]


def public_manifest(manifest: Manifest) -> Manifest:
    """Returns a graft's manifest with a placeholder for each local path. Its hashes are still the local files'."""
    names, options = _stand_ins(manifest), manifest.options
    inputs = {
        role: replace(record, location=names.get(record.location, record.location))
        for role, record in manifest.inputs.items()
    }
    plus = tuple(replace(further, location=without_paths(further.location, names)) for further in options.plus)
    report = Report(**_with_public_texts(vars(manifest.report), names))
    return replace(manifest, inputs=inputs, options=replace(options, plus=plus), report=report)


def without_paths(text: str, stand_ins: Mapping[str, str] | None = None) -> str:
    """Returns `text` with each local path replaced by its entry in `stand_ins`, or else by `/<local>`."""
    if "/" not in text and "\\" not in text:
        return text
    names = {hub.WITHHELD: hub.WITHHELD, **(stand_ins or {})}
    known = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    # The parts come in threes: other text, a known path, and the file that is named inside that path.
    parts = re.split(rf"(?<![\w.-])({known})(?![\w-]|\.\w)((?:/[^\s:,;]*)?)", text)
    parts[0::3] = [_PATH_IN_TEXT.sub(hub.WITHHELD, part) for part in parts[0::3]]
    parts[1::3] = [names[part] for part in parts[1::3]]
    return "".join(parts)


def _stand_ins(manifest: Manifest) -> dict[str, str]:
    """Maps the path of each local input of a graft to a placeholder, such as `/<local>/base`, for publishing."""
    names: dict[str, str] = {}
    for role, record in manifest.inputs.items():
        if record.location.startswith("/") and not record.location.startswith(hub.WITHHELD):
            last = Path(record.location).name
            stand_in = f"{hub.WITHHELD}/{last if _NAMED_BY_ITS_STEP.fullmatch(last) else role}"
            # The log spells out the bytes of a name that is not UTF-8.
            for spelling in (record.location, record.location.encode(errors="backslashreplace").decode()):
                names.setdefault(spelling, stand_in)
    return names


def _with_public_texts(value: Any, stand_ins: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_public_texts(inner, stand_ins) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_public_texts(inner, stand_ins) for inner in value]
    return without_paths(value, stand_ins) if isinstance(value, str) else value


def _may_hold_paths(name: str) -> bool:
    return name == LOG_FILE or name.endswith("config.json")


def _as_written(graft: Path, manifest: Manifest, name: str) -> bytes | None:
    """Returns the content of one of a graft's files, or None if it is gone or no longer matches the manifest's hash."""
    content = read_small_file(graft / name) if (graft / name).is_file() else None
    return content if content is not None and record_of_bytes(content) == manifest.files[name] else None


def _public_content(name: str, content: bytes, manifest: Manifest) -> bytes:
    if name == LOG_FILE:
        return without_paths(content.decode(errors="backslashreplace"), _stand_ins(manifest)).encode()
    return public_config(name, content)


def public_config(name: str, content: bytes) -> bytes:
    """Returns a config file without the settings that name local files.

    transformers sets those anew when it loads a model.
    """
    settings = parse_json(content, name)
    # At the top level, this setting may be a relative path that looks like a hub id, so it always goes. In the config
    # of a model's part, a hub id may be needed, so it stays.
    public = _public_settings({key: value for key, value in settings.items() if key not in _WHERE_IT_WAS_LOADED_FROM})
    return content if public == settings else json_bytes(public)


def _public_settings(value: Any) -> Any:
    if isinstance(value, list):
        return [hub.WITHHELD if _is_local_path("", inner) else _public_settings(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    public = {}
    for key, inner in value.items():
        if _MODELS_OWN_TEXT.search(key):
            public[key] = inner
        elif not _is_local_path(key, inner):
            public[key] = _public_settings(inner)
    return public


def _is_local_path(key: str, value: object) -> bool:
    if not (isinstance(value, str) and value) or "://" in value.removeprefix("file://"):
        return False
    is_deeper_than_a_hub_id = key.endswith(("_path", "_file", "_dir")) and value.count("/") > 1
    return is_deeper_than_a_hub_id or _PATH_AS_VALUE.fullmatch(value) is not None

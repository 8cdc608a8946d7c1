"""Checks that no setting but `train.lora` makes the run train an adapter, such as LoRA.

It looks at the words of parsed config keys, so neither a comment nor "exploration", which contains "lora", raises an
alarm.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regraft.core.config_files import parse_value, read_document
from regraft.core.errors import UsageError
from regraft.core.findings import Finding
from regraft.train.launch.job import Job

_METHODS = {"lora", "qlora", "dora", "adalora", "rslora", "loftq", "peft", "adapter", "adapters"}
_NAMES_A_METHOD = {"method", "type", "mode", "technique", "strategy"}
_OFF: tuple[object, ...] = (None, False, 0, "", "none", "no", "off", "false", [], {})
_FIX = "this run is to train all parameters, so remove that setting. The built-in trainer has train.lora for adapters."


def check_method(job: Job) -> Iterator[Finding]:
    train = job.train
    places: dict[str, Any] = {"train.args": train.args, "train.script_args": _as_mapping(train.script_args)}
    if train.script_config and Path(train.script_config).is_file():
        try:
            places[train.script_config] = read_document(Path(train.script_config))
        except UsageError as error:
            yield Finding(
                "warning",
                "method",
                f"{error} regraft could not read this file, train.script_config, so it was not checked for adapter "
                "settings such as LoRA's.",
            )
    for place, settings in places.items():
        for key in _adapter_settings(settings, ""):
            yield Finding("error", "method", f"{place} sets {key}, which trains an adapter.", _FIX)
    if train.script and train.venv and any(Path(train.venv).glob("lib/python*/site-packages/peft")):
        yield Finding(
            "warning",
            "method",
            f"peft is installed in {train.venv}.",
            "make sure that the trainer does not use it to train an adapter, such as LoRA.",
        )


def _as_mapping(words: list[str]) -> dict[str, Any]:
    """Returns a command line's options as a mapping from each name to its value."""
    mapping = {}
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        name, equals, value = word.partition("=")
        if equals:
            mapping[name] = parse_value(value)
        elif word.startswith("--") and not word.startswith(("--no-", "--no_")):
            mapping[name] = True if following.startswith("--") else parse_value(following)
    return mapping


def _words(key: object) -> list[str]:
    """Splits a key such as `useLoRA` or `lora_r` into lower-case words."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub("(?i)lora", "lora", str(key)))
    return re.findall("[a-z]+", spaced.lower()) + (["lora"] if re.search("[a-z]Lo[Rr][Aa]", str(key)) else [])


def _adapter_settings(settings: Any, prefix: str) -> Iterator[str]:
    """Yields each setting, at any depth, that turns on an adapter."""
    if isinstance(settings, list):
        for item in settings:
            yield from _adapter_settings(item, prefix)
    if not isinstance(settings, dict):
        return
    # With `use_lora: false`, a `lora_r` beside it has no effect.
    switched_off = any(
        _METHODS & set(_words(key)) and "use" in _words(key) and _is_off(value) for key, value in settings.items()
    )
    for key, value in settings.items():
        words = set(_words(key))
        if words & _METHODS:
            if not _is_off(value) and not (switched_off and "use" not in words):
                yield f"{prefix}{key}"
        elif words & _NAMES_A_METHOD and isinstance(value, str) and value.lower() in _METHODS:
            yield f"{prefix}{key}: {value}"
        else:
            yield from _adapter_settings(value, f"{prefix}{key}.")


def _is_off(value: Any) -> bool:
    if isinstance(value, dict) and any(_is_off(value[key]) for key in ("enabled", "enable", "use") if key in value):
        return True
    return (value.lower() if isinstance(value, str) else value) in _OFF

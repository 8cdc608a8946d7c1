"""Checks `train.args` against transformers' TrainingArguments."""

import dataclasses
from collections.abc import Mapping
from difflib import get_close_matches
from enum import Enum
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from regraft.core.errors import UsageError

_PLAIN_TYPES = (bool, int, float, str)


def checked_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `train.args` with each value in the type that TrainingArguments declares. Raises for a wrong one.

    For example, `1e3` as a count of steps becomes 1000, and `yes` as a switch becomes true.
    """
    from transformers import TrainingArguments

    types = {field.name: field.type for field in dataclasses.fields(TrainingArguments) if field.init}
    checked, problems = {}, []
    for name, value in given.items():
        if name not in types:  # transformers renamed this setting within version 5.
            name = name.replace("activation_checkpointing", "gradient_checkpointing")
        if name not in types:
            nearest = "warmup_steps, which also takes a share" if name == "warmup_ratio" else None
            nearest = nearest or next(iter(get_close_matches(name, types, 1)), None)
            hint = f"Did you mean {nearest}?" if nearest else "Remove it."
            problems.append(f"train.args.{name}: TrainingArguments has no such setting. {hint}")
            continue
        try:
            checked[name] = _converted(value, get_args(types[name]) or (types[name],))
        except ValueError as error:
            problems.append(f"train.args.{name}: {error}, not {value!r}.")
    if problems:
        raise UsageError("\n".join(problems))
    return checked


def _converted(value: Any, choices: tuple[Any, ...]) -> Any:
    """Returns a value of `train.args` in one of the types `choices`. Raises ValueError if it cannot be converted."""
    if value is None and type(None) in choices:
        return None
    if words := next((choice for choice in choices if isinstance(choice, type) and issubclass(choice, Enum)), None):
        # A YAML 1.1 reader turns the word `no` into false.
        word, allowed = "no" if value is False else value, [member.value for member in words]
        if word not in allowed:
            raise ValueError(f"must be one of {', '.join(allowed)}")
        return word
    kinds = [choice for choice in choices if choice is not type(None)]
    if len(kinds) != 1 or kinds[0] not in _PLAIN_TYPES or (kinds[0] is float and type(value) is int):
        return value
    try:
        return str(value) if kinds[0] is str else TypeAdapter(kinds[0]).validate_python(value)
    except ValidationError:
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kinds[0]]
        raise ValueError(f"must be {wanted}") from None

"""Prints docs/config.md from the settings models."""

import json
from itertools import groupby
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from regraft.flows.config import RunConfig, all_keys

INTRODUCTION = """# Config

A config is one YAML file, in which an unknown key is an error. `--set KEY=VALUE` overrides a key. In a run's config,
a relative path starts from the file's folder, also if `--set` gives that path.
`make reference` writes this page from the source."""


def choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [f"`{value}`" for value in get_args(annotation)]
    return [word for part in get_args(annotation) for word in choices(part)]


def row(key: str, field: Any) -> str:
    default = "required" if field.is_required() else ""
    if not field.is_required() and field.default not in (None, [], {}) and not isinstance(field.default, BaseModel):
        default = f"`{json.dumps(field.default).strip(chr(34))}`"
    listed = choices(field.annotation)
    meaning = " ".join(field.description.split()) + (f" Values: {', '.join(listed)}." if len(listed) > 1 else "")
    return f"| `{key}` | {default} | {meaning} |"


def main() -> None:
    print(INTRODUCTION)
    described = [(key, field) for key, field in all_keys(RunConfig) if field.description]
    # A model that serves two keys is listed under the first.
    once = {id(field): (key, field) for key, field in reversed(described)}
    described = sorted((each for each in described if each in once.values()), key=lambda each: "." in each[0])
    for section, keys in groupby(described, lambda each: each[0].split(".")[0] if "." in each[0] else "Top level"):
        print(f"\n## {section}\n\n| key | default | meaning |\n|---|---|---|")
        print(*(row(key, field) for key, field in keys), sep="\n")


if __name__ == "__main__":
    main()

"""The files that a config or a tokenizer names, and what is wrong with a folder as a server would read it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from regraft.checkpoints.layouts.model_files import CONFIG, PROCESSOR_FILES, is_training_file
from regraft.core.formatting import few
from regraft.core.storage import json_bytes, parse_json, read_small_file
from regraft.graft.config.agreement import Shapes, disagreements
from regraft.graft.config.spelling import Section, for_both_versions, strings_in, tokenizer_for_both_versions

TOKENIZER_CONFIG = "tokenizer_config.json"
NAMING_FILES = (CONFIG, TOKENIZER_CONFIG, *PROCESSOR_FILES)
_WEIGHTS_KEY = "transformers_weights"  # The name of the weights' file, where that is not the usual one.


def as_served(files: Mapping[str, bytes], folders: Sequence[Path], warnings: list[str]) -> dict[str, bytes]:
    """In both spellings, and with the code that they name, from the first of `folders` that has it. None is run."""
    served = dict(files)
    for name in (each for each in NAMING_FILES if each in files):
        settings = parse_json(files[name], name)
        mended = _respelled(name, settings, files)
        for role, modules in _code_of(settings).items():
            homes = reversed(folders) if name == TOKENIZER_CONFIG else folders  # The tokenizer is the instruct model's.
            if home := next((each for each in homes if all((each / module).is_file() for module in modules)), None):
                served = code_in(home) | served
            else:
                warnings.append(f"{name} names {few(modules)}, which no input has, so it no longer does for {role}.")
                mended = _without_code(mended, role)
        if mended != settings:
            served[name] = json_bytes(mended)
    return served


def code_in(folder: Path) -> dict[str, bytes]:
    """All of it, since one module imports another."""
    return {path.name: read_small_file(path) for path in sorted(folder.glob("*.py")) if not is_training_file(path.name)}


def names_code(files: Mapping[str, bytes]) -> bool:
    return any(_code_of(parse_json(files[name], name)) for name in files if name.endswith("config.json"))


def flaws(files: Mapping[str, bytes], shapes: Shapes) -> Iterator[str]:
    """`files` has every file's name, and the content of the `NAMING_FILES`."""
    for name in (each for each in NAMING_FILES if each in files):
        settings = parse_json(files[name], name)
        both = _respelled(name, settings, files)
        if keys := sorted(
            key for key in both.keys() | settings.keys() if repr(both.get(key)) != repr(settings.get(key))
        ):
            yield f"{name}: transformers 4 and 5 do not read its {few(keys)} alike."
        if missing := sorted({each for modules in _code_of(settings).values() for each in modules} - files.keys()):
            yield f"{name}: names {few(missing)}, which is not there."
        if name == CONFIG:
            yield from (f"{name}: {each}." for each in disagreements(settings, shapes))


def _respelled(name: str, settings: Section, files: Mapping[str, bytes]) -> Section:
    if name == CONFIG:
        return {key: value for key, value in for_both_versions(settings).items() if key != _WEIGHTS_KEY}
    return tokenizer_for_both_versions(settings, files) if name == TOKENIZER_CONFIG else settings


def _code_of(settings: Section) -> dict[str, list[str]]:
    """The files, by the class that needs them. `owner/name--module.Class` is in another repository."""
    named: Any = settings.get("auto_map")
    roles = named if isinstance(named, dict) else {"AutoTokenizer": named}
    classes = {role: [each for each in strings_in(value) if "--" not in each] for role, value in roles.items()}
    return {role: [f"{each.rpartition('.')[0]}.py" for each in own] for role, own in classes.items() if own}


def _without_code(settings: Section, role: str) -> Section:
    named = settings["auto_map"]
    rest = {key: value for key, value in named.items() if key != role} if isinstance(named, dict) else {}
    return {key: value for key, value in settings.items() if key != "auto_map"} | ({"auto_map": rest} if rest else {})

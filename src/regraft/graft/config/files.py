"""Gathers the Python files that a model's config or tokenizer names, and finds flaws that would stop it loading."""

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
_WEIGHTS_KEY = "transformers_weights"  # This setting names the weights' file, if that has an unusual name.


def as_served(files: Mapping[str, bytes], folders: Sequence[Path], warnings: list[str]) -> dict[str, bytes]:
    """Returns a model's config and tokenizer `files` in a form that both transformers 4 and 5 read correctly.

    The Python files that their `auto_map` names are added. Those are copied from the first of `folders` that has them,
    and are never run.
    """
    served = dict(files)
    for name in (naming for naming in NAMING_FILES if naming in files):
        settings = parse_json(files[name], name)
        mended = _respelled(name, settings, files)
        for role, modules in _code_of(settings).items():
            homes = reversed(folders) if name == TOKENIZER_CONFIG else folders  # The tokenizer is the instruct model's.
            if home := next(
                (naming for naming in homes if all((naming / module).is_file() for module in modules)), None
            ):
                served = code_in(home) | served
            else:
                warnings.append(
                    f"{name} names {few(modules)}, which no input has, so its entry for {role} was removed."
                )
                mended = _without_code(mended, role)
        if mended != settings:
            served[name] = json_bytes(mended)
    return served


def code_in(folder: Path) -> dict[str, bytes]:
    """Returns every Python file in a folder, because one module may import another.

    A trainer's own script is left out.
    """
    return {path.name: read_small_file(path) for path in sorted(folder.glob("*.py")) if not is_training_file(path.name)}


def names_code(files: Mapping[str, bytes]) -> bool:
    """True if a config among `files` has an `auto_map` that names Python files which come with the model."""
    return any(_code_of(parse_json(files[name], name)) for name in files if name.endswith("config.json"))


def flaws(files: Mapping[str, bytes], shapes: Shapes) -> Iterator[str]:
    """Yields each flaw in a model's config and tokenizer files that could make transformers or a server misread it.

    `files` has the name of every file, and the content of the `NAMING_FILES`. Manifests store these sentences, and
    `verify` compares them word for word, so their wording must not change.
    """
    for name in (naming for naming in NAMING_FILES if naming in files):
        settings = parse_json(files[name], name)
        both = _respelled(name, settings, files)
        if keys := sorted(
            key for key in both.keys() | settings.keys() if repr(both.get(key)) != repr(settings.get(key))
        ):
            yield f"{name}: transformers 4 and 5 do not read its {few(keys)} alike."
        if missing := sorted({naming for modules in _code_of(settings).values() for naming in modules} - files.keys()):
            yield f"{name}: names {few(missing)}, which is not there."
        if name == CONFIG:
            yield from (f"{name}: {naming}." for naming in disagreements(settings, shapes))


def _respelled(name: str, settings: Section, files: Mapping[str, bytes]) -> Section:
    if name == CONFIG:
        return {key: value for key, value in for_both_versions(settings).items() if key != _WEIGHTS_KEY}
    return tokenizer_for_both_versions(settings, files) if name == TOKENIZER_CONFIG else settings


def _code_of(settings: Section) -> dict[str, list[str]]:
    """Returns the Python files that `auto_map` names, by the Auto class that needs them.

    An entry such as `owner/name--module.Class` is in another repository, and is left out.
    """
    named: Any = settings.get("auto_map")
    roles = named if isinstance(named, dict) else {"AutoTokenizer": named}
    classes = {role: [name for name in strings_in(value) if "--" not in name] for role, value in roles.items()}
    return {role: [f"{name.rpartition('.')[0]}.py" for name in own] for role, own in classes.items() if own}


def _without_code(settings: Section, role: str) -> Section:
    named = settings["auto_map"]
    rest = {key: value for key, value in named.items() if key != role} if isinstance(named, dict) else {}
    return {key: value for key, value in settings.items() if key != "auto_map"} | ({"auto_map": rest} if rest else {})

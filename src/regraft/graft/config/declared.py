"""Reads what transformers' classes declare about a model type, such as the default of a setting.

The modules are parsed and not imported, because importing them would load torch, which takes seconds.
"""

import ast
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_USUAL_THETA = 10_000.0
_KEPT_IN_FP32 = "_keep_in_fp32_modules_strict"


@cache
def declared(model_type: str) -> dict[str, Any]:
    """Returns the literal attributes of transformers' config class for a model type, or {} for an unknown type.

    These are the defaults of its settings, and `attribute_map`, which gives some settings a second name.
    """
    words = model_type.replace("-", "_").split("_")
    for length in range(len(words), 0, -1):  # The class of gemma3_text is in gemma3's module.
        for attributes in _class_attributes(_source_of("configuration", words[:length])):
            if attributes.get("model_type") == model_type:
                return {"rope_theta": attributes.get("default_theta", _USUAL_THETA), **attributes}
    return {}


@cache
def modules_kept_in_fp32(model_type: str) -> list[str]:
    """Returns the globs of the modules that transformers always loads in fp32 for a model type."""
    source = _source_of("modeling", model_type.replace("-", "_").removesuffix("_text").split("_"))
    if _KEPT_IN_FP32.encode() not in source:  # Most models have no such list, and are spared the parsing.
        return []
    return [glob for attributes in _class_attributes(source) for glob in attributes.get(_KEPT_IN_FP32) or ()]


def _source_of(kind: str, words: list[str]) -> bytes:
    """Returns the text of transformers' `models/FAMILY/KIND_FAMILY.py`, or nothing if there is no such file."""
    package, family = find_spec("transformers"), "_".join(words)
    if package and package.origin and all(map(str.isalnum, words)):
        with suppress(OSError):
            return (Path(package.origin).parent / "models" / family / f"{kind}_{family}.py").read_bytes()
    return b""


def _class_attributes(source: bytes) -> Iterator[dict[str, Any]]:
    """Yields, for each class in a module, the attributes whose values are literals."""
    for definition in ast.parse(source).body:
        if isinstance(definition, ast.ClassDef):
            yield _literals(definition)


def _literals(definition: ast.ClassDef) -> dict[str, Any]:
    found = {}
    for line in definition.body:
        if isinstance(line, ast.Assign | ast.AnnAssign) and line.value:
            with suppress(ValueError):
                name = line.targets[0] if isinstance(line, ast.Assign) else line.target
                found[ast.unparse(name)] = ast.literal_eval(line.value)
    return found

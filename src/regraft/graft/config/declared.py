"""What transformers' config class of a model type declares. Its source is read, as importing it would import torch."""

import ast
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_USUAL_THETA = 10_000.0


@cache
def declared(model_type: str) -> dict[str, Any]:
    """Each default that is a literal, and `attribute_map`, the settings' second names. Empty for an unknown type."""
    package, words = find_spec("transformers"), model_type.replace("-", "_").split("_")
    if not (package and package.origin and all(map(str.isalnum, words))):
        return {}
    for length in range(len(words), 0, -1):  # gemma3_text is among gemma3's.
        name = "_".join(words[:length])
        path = Path(package.origin).parent / "models" / name / f"configuration_{name}.py"
        for node in ast.parse(path.read_bytes()).body if path.is_file() else ():
            if isinstance(node, ast.ClassDef) and (found := _literals(node)).get("model_type") == model_type:
                return {"rope_theta": found.get("default_theta", _USUAL_THETA), **found}
    return {}


def _literals(definition: ast.ClassDef) -> dict[str, Any]:
    found = {}
    for line in definition.body:
        if isinstance(line, ast.Assign | ast.AnnAssign) and line.value:
            with suppress(ValueError):
                name = line.targets[0] if isinstance(line, ast.Assign) else line.target
                found[ast.unparse(name)] = ast.literal_eval(line.value)
    return found

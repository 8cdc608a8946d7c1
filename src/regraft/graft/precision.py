"""Which tensors stay fp32 whatever the save dtype: rounding a router's bias changes which experts are picked."""

import re
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from regraft.checkpoints.weights.dtypes import F32
from regraft.checkpoints.weights.tensors import Tensor
from regraft.graft.model_config import sections

ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")  # Also in models that bring their own code.
_DECLARATION = re.compile(r"_keep_in_fp32_modules_strict = \[(.*?)\]", re.DOTALL)
_SMALL_SHARE = 0.1


def kept_in_fp32(models: Iterable[Mapping[str, Tensor]], config: dict[str, Any]) -> set[str]:
    """Tensors that a model holds in fp32 on purpose: its architecture says so, or nearly all the rest is 16-bit."""
    kept: set[str] = set()
    for tensors in models:
        wide = {name: tensor.count for name, tensor in tensors.items() if tensor.dtype == F32}
        if sum(wide.values()) < _SMALL_SHARE * sum(tensor.count for tensor in tensors.values()):
            kept |= wide.keys()
        elif wide:
            declared = re.compile("|".join([*ROUTER_BIASES, *_declared_by_architecture(config)]))
            kept |= {name for name in wide if declared.search(name)}
    return kept


def _declared_by_architecture(config: dict[str, Any]) -> list[str]:
    """transformers' own list, read from its source: importing a model's module would load torch."""
    package = find_spec("transformers")
    if package is None or package.origin is None:
        return []
    patterns = []
    for section in sections(config):
        family = re.sub(r"\W", "_", str(section.get("model_type"))).removesuffix("_text")
        source = Path(package.origin).parent / "models" / family / f"modeling_{family}.py"
        if len(family) < 100 and source.is_file():
            for declaration in _DECLARATION.findall(source.read_text(encoding="utf-8")):
                patterns += [glob.replace("*", ".*") for glob in re.findall(r'"([^"]+)"', declaration)]
    return patterns

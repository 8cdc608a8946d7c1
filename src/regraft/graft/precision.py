"""Decides which of a graft's tensors stay in fp32, whatever dtype the rest is saved in.

For example, rounding the bias of a mixture of experts' router would change which experts are picked.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from regraft.checkpoints.weights.dtypes import F32
from regraft.checkpoints.weights.tensors import Tensor
from regraft.graft.config.declared import modules_kept_in_fp32
from regraft.graft.model_config import sections

ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")  # Models that bring their own code use these names too.
_SMALL_SHARE = 0.1


def kept_in_fp32(models: Iterable[Mapping[str, Tensor]], config: dict[str, Any]) -> set[str]:
    """Returns the names of the tensors that any of `models` holds in fp32 on purpose.

    A tensor counts if nearly all the rest of its model is 16-bit, or if the architecture lists it.
    """
    kept: set[str] = set()
    for tensors in models:
        fp32_counts = {name: tensor.count for name, tensor in tensors.items() if tensor.dtype == F32}
        if sum(fp32_counts.values()) < _SMALL_SHARE * sum(tensor.count for tensor in tensors.values()):
            kept |= fp32_counts.keys()
        elif fp32_counts:
            declared = re.compile("|".join([*ROUTER_BIASES, *_declared_by_architecture(config)]))
            kept |= {name for name in fp32_counts if declared.search(name)}
    return kept


def _declared_by_architecture(config: dict[str, Any]) -> list[str]:
    """Returns a regular expression for each module that transformers keeps in fp32 for this config."""
    globs = (glob for section in sections(config) for glob in modules_kept_in_fp32(str(section.get("model_type"))))
    return [glob.replace("*", ".*") for glob in globs]

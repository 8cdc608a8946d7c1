"""Finds out whether a model can keep packed documents from attending to each other."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from regraft.graft.model_config import sections

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_MASKS_BY_POSITION = re.compile(
    r'"position_ids": position_ids,|create_\w*causal_mask[^()]*\([^()]*position_ids=position_ids,'
)
_LOOKS_PAST_THE_MASK = ("_is_stateful = True", "attention_mask = torch.ones")


def isolates_documents(config: dict[str, Any]) -> bool:
    """True if the model masks attention between documents when the positions start again.

    This is read from transformers' source for the architecture, because ZeRO-3's weights cannot be tried out before
    training starts. A model that used the positions but not the mask would see several documents at the same positions.
    """
    from transformers.models.auto.configuration_auto import model_type_to_module_name

    package, text = find_spec("transformers"), sections(config)[-1]
    family = re.sub(r"\W", "_", model_type_to_module_name(str(text.get("model_type"))))[:100]
    assert package
    source = Path(str(package.origin)).parent / "models" / family / f"modeling_{family}.py"
    if "auto_map" in config or not source.is_file() or not {*(text.get("layer_types") or ())} <= _ATTENTION:
        return False
    code = source.read_text(encoding="utf-8")
    return bool(_MASKS_BY_POSITION.search(code)) and not any(sign in code for sign in _LOOKS_PAST_THE_MASK)

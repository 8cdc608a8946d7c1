"""Finds the part of a transformers model that reads and writes text. Importing this module imports transformers."""

from typing import Any

import transformers


def auto_class(config: Any) -> Any:
    """Returns the `AutoModel…` class that loads a model of this config as one that writes text.

    Some models that also see images, such as Mistral Small 3, have no class for their text alone.
    """
    has_no_text_class = type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if has_no_text_class and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def towers_of(model: Any) -> list[Any]:
    """Returns the parameters that text never passes through: those of a vision or audio tower, and its projector."""
    if not any(name.startswith(("vision", "audio")) for name in model.config.sub_configs):
        return []
    parts = filter(None, (model.get_decoder(), model.get_output_embeddings()))
    for_text = {id(parameter) for part in parts for parameter in part.parameters()}
    return [parameter for parameter in model.parameters() if id(parameter) not in for_text]

"""Reads config.json as a plain dict, in the spellings of transformers 4 and 5."""

from collections.abc import Mapping
from typing import Any

ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings")


def sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The config, and the language model's part of it if it is multimodal."""
    text = config.get("text_config")
    return [config, text] if isinstance(text, dict) else [config]


def setting(config: dict[str, Any], key: str) -> Any:
    return next((section[key] for section in sections(config) if section.get(key) is not None), None)


def is_tied(config: dict[str, Any]) -> bool:
    """transformers 4 leaves the key out when it is true."""
    return setting(config, "tie_word_embeddings") is not False


def extra_layers(*configs: dict[str, Any]) -> range:
    """The numbers of the multi-token-prediction layers that follow the ordinary ones."""
    for config in configs:
        layers, extra = setting(config, "num_hidden_layers"), setting(config, "num_nextn_predict_layers")
        if isinstance(layers, int) and isinstance(extra, int) and extra:
            return range(layers, layers + extra)
    return range(0)


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """One spelling for the position settings, so that two configs can be compared."""
    section = sections(config)[-1]
    found = {key: section[key] for key in ("rope_theta", "max_position_embeddings") if section.get(key) is not None}
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(section.get(key), Mapping):
            found |= {"rope_type" if name == "type" else name: value for name, value in section[key].items()}
    if found.get("rope_type") == "default":
        del found["rope_type"]
    return found


def rope_differences(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Each position setting that differs. One that a config leaves to its default counts only if it is scaling."""
    first, second = rope_settings(ours), rope_settings(theirs)
    keys = (first.keys() & second.keys()) | {"rope_type"} if first and second else set()
    return {key: (first.get(key), second.get(key)) for key in sorted(keys) if first.get(key) != second.get(key)}

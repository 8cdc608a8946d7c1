"""Reads config.json as a plain dict."""

from typing import Any


def sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the config, followed by the language model's part of it if the model is multimodal."""
    text = config.get("text_config")
    return [config, text] if isinstance(text, dict) else [config]


def setting(config: dict[str, Any], key: str) -> Any:
    """Returns a setting from the config or from its language model's part, or None if neither has it."""
    return next((section[key] for section in sections(config) if section.get(key) is not None), None)


def is_tied(config: dict[str, Any]) -> bool:
    """True if the head shares the embedding's weights. transformers 4 leaves the key out when it is true."""
    return setting(config, "tie_word_embeddings") is not False


def extra_layers(*configs: dict[str, Any]) -> range:
    """Returns the numbers of the multi-token-prediction layers, which follow the ordinary layers."""
    for config in configs:
        layers, extra = setting(config, "num_hidden_layers"), setting(config, "num_nextn_predict_layers")
        if isinstance(layers, int) and isinstance(extra, int) and extra:
            return range(layers, layers + extra)
    return range(0)

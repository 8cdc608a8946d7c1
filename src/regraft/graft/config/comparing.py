"""Finds the settings in which two configs differ in meaning, however each config spells them."""

from collections.abc import Iterator
from typing import Any

from regraft.graft.config.declared import declared
from regraft.graft.config.spelling import ROPE_KEYS, Section, plain_copy, rope_of
from regraft.graft.model_config import sections

# Keys that start like this say who saved the model or how it was trained. They change nothing that it computes.
_NO_MEANING = (
    *("_", "transformers", "architectures", "model_type", "auto_map", "dtype", "torch_dtype", "quantization_config"),
    *("initializer_range", "pretraining_tp", "gradient_checkpointing", "output_", "unsloth", "id2label", "label2id"),
)


def meaning(config: Section) -> Section:
    """Returns the settings of a model's config that affect what it computes, in a form that can be compared.

    The language model's settings have plain keys. Those of the model's other parts have dotted keys.
    """
    *outer, text = sections(plain_copy(config))
    found = _meaning(outer[0]) if outer else {}
    return {key: value for key, value in found.items() if not key.startswith("text_config.")} | _meaning(text)


def position_settings(config: Section) -> Section:
    """Returns a config's context lengths and RoPE settings, in one form whichever transformers version saved it."""
    text = sections(config)[-1]
    lengths = ("max_position_embeddings", "original_max_position_embeddings")
    return {key: text[key] for key in lengths if text.get(key) is not None} | rope_of(text)


def differences(ours: Section, theirs: Section) -> dict[str, tuple[Any, Any]]:
    """Returns the settings that differ between two configs, each with both values.

    If only one config states a setting, the other is taken to have its class's default.
    """
    if not (ours and theirs):
        return {}
    first, second = meaning(ours), meaning(theirs)
    if first.keys() != second.keys():
        positions = position_settings(ours).keys() | position_settings(theirs).keys()
        _complete(first, ours, second, positions)
        _complete(second, theirs, first, positions)
    shared = sorted(first.keys() & second.keys())
    return {key: (first[key], second[key]) for key in shared if _plain(first[key]) != _plain(second[key])}


def _complete(found: Section, config: Section, other: Section, positions: set[str]) -> None:
    """Adds to `found`, the settings of `config`, a default for each setting that only the `other` config states."""
    defaults = declared(str(sections(config)[-1].get("model_type")))
    for names in defaults.get("attribute_map", {}).items():
        if stated := [found[name] for name in names if name in found]:
            found.update({name: stated[0] for name in names if name not in found})
    for key in other.keys() - found.keys():
        # transformers derives the `_types` lists, so None is not their real default.
        if key in defaults and not (defaults[key] is None and key.endswith("_types")):
            found[key] = defaults[key]
            continue
        is_scaling = key in positions and key not in ("rope_theta", "partial_rotary_factor", "local")
        # A model that brings its own code may have any default.
        if is_scaling or (not defaults and other[key] and "." not in key):
            found[key] = None


def _meaning(section: Section) -> Section:
    found = dict(_flat({key: value for key, value in section.items() if key not in ROPE_KEYS}))
    found |= position_settings({key: value for key, value in section.items() if key != "text_config"})
    heads, width = found.get("num_attention_heads"), found.get("hidden_size")
    if isinstance(heads, int) and isinstance(width, int) and heads:
        for key, derived in (("head_dim", width // heads), ("num_key_value_heads", heads)):
            if found.get(key) is None:
                found[key] = declared(str(section.get("model_type"))).get(key) or derived
    if found.get("use_sliding_window") is False:
        found |= {"sliding_window": None, "max_window_layers": None}
    return found


def _flat(section: Section) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict) and key.endswith("_config") and not key.startswith(_NO_MEANING):
            yield from ((f"{key}.{inner}", setting) for inner, setting in _meaning(value).items())
        elif not key.startswith(_NO_MEANING):
            yield key, value


def _plain(value: Any) -> Any:
    """Returns a config value in a form that can be compared: a list of one item becomes that item."""
    if isinstance(value, list | tuple):
        return value[0] if len(value) == 1 else list(value)
    return value

"""Writes a config setting in both forms, where transformers 4 and 5 name or structure that setting differently.

Each version ignores the form that is meant for the other.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

Section = dict[str, Any]

_THETA, _SHARE = "rope_theta", "partial_rotary_factor"
# The names that some RoPE settings have in transformers 4, by the start of the model type. `local` is the theta of the
# layers with a sliding window.
_OWN_NAMES = {
    "gpt_neox": {_THETA: "rotary_emb_base", _SHARE: "rotary_pct"},
    "gemma3": {"local": "rope_local_base_freq"},
    "modernbert": {_THETA: "global_rope_theta", "local": "local_rope_theta"},
    "olmo3": {"local": _THETA},
}
_RENAMED_IN_5 = {"qwen3_moe": {"num_local_experts": "num_experts"}}
_RENAMED_IN_5 |= dict.fromkeys(("qwen3_vl_moe_text", "qwen3_omni_moe_text"), _RENAMED_IN_5["qwen3_moe"])
ROPE_KEYS = (
    *(_THETA, _SHARE, "rope_scaling", "rope_parameters", "max_position_embeddings", "original_max_position_embeddings"),
    *(name for names in _OWN_NAMES.values() for name in names.values()),
)


def for_both_versions(config: Section) -> Section:
    """Returns a copy of a model's config that transformers 4 and 5 read alike."""
    both = plain_copy(config)
    for section in _models_in(both):
        section.update(_rope_in_4(section))
        renamed = _RENAMED_IN_5.get(str(section.get("model_type")), {})
        section.update({old: section[new] for new, old in renamed.items() if new in section})
        if isinstance(names := section.get("architectures"), list):  # fully_shard renames the model's class.
            section["architectures"] = [str(name).removeprefix("FSDP") for name in names]
    return both


def plain_copy(config: Section) -> Section:
    """Returns a deep copy of a config, with infinity as a plain float.

    transformers 5 saves infinity, which state-space models have as a limit, as `{"__float__": "Infinity"}`.
    """
    copied: Section = json.loads(
        json.dumps(config), object_hook=lambda part: float(part["__float__"]) if [*part] == ["__float__"] else part
    )
    return copied


def tokenizer_for_both_versions(settings: Section, files: Collection[str]) -> Section:
    """Returns tokenizer_config.json's settings in a form for transformers 4 and 5, without paths of absent files."""
    both = {
        key: value
        for key, value in settings.items()
        if not (key.endswith(("_file", "_files")) and any(name not in files for name in strings_in(value)))
    }
    if isinstance(extra := both.get("extra_special_tokens"), list):  # transformers 4 takes only a mapping here.
        earlier = both.get("additional_special_tokens") or []
        both["additional_special_tokens"] = [*earlier, *(token for token in extra if token not in earlier)]
        del both["extra_special_tokens"]
    if both.get("tokenizer_class") == "TokenizersBackend":
        both["tokenizer_class"] = "PreTrainedTokenizerFast"
    return both


def strings_in(value: Any) -> list[str]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]


def rope_of(section: Section) -> Section:
    """Returns a config's RoPE settings as transformers 5 reads them, in one form whichever version saved them.

    Settings at their default are left out.
    """
    names, stated = _own_names(section), _mapping(section.get("rope_parameters"))
    scaling, by_layer = _mapping(section.get("rope_scaling")), {}
    if is_by_layer(stated) and "local" not in names:
        return stated
    if is_by_layer(stated):
        by_layer = {"local": _mapping(stated.get("sliding_attention")).get(_THETA)}
        stated, scaling = _mapping(stated.get("full_attention")) | scaling, {}
    found = {key: section.get(names.get(key, key)) for key in (_THETA, _SHARE, *names)}
    for source in (scaling or stated, by_layer):
        found |= {key: value for key, value in source.items() if value is not None}
    kind = found.pop("rope_type", None) or found.get("type")
    found.pop("type", None)
    return {key: value for key, value in (found | {"rope_type": kind}).items() if value not in (None, "default")}


def is_by_layer(parameters: Section) -> bool:
    """True if the RoPE parameters are given for each kind of layer separately."""
    return any(isinstance(value, Mapping) for value in parameters.values())


def _rope_in_4(section: Section) -> Section:
    """Returns the RoPE settings that transformers 4 needs beside transformers 5's `rope_parameters`."""
    if not section.get("rope_parameters") or is_by_layer(rope := rope_of(section)):
        return {}
    names = _own_names(section)
    spelled = {names.get(key, key): rope.pop(key) for key in ("local", _THETA, _SHARE) if key in rope}
    if not rope or section.get("rope_scaling"):
        return spelled
    rope.setdefault("rope_type", "default")
    # Phi's config class accepts exactly these keys, and no others.
    if str(section.get("model_type")).startswith(("phi3", "phi4")):
        if "original_max_position_embeddings" in rope:
            spelled["original_max_position_embeddings"] = rope["original_max_position_embeddings"]
        if rope["rope_type"] == "default":
            return spelled
        rope = {"type": rope["rope_type"], **{key: rope.get(key) for key in ("short_factor", "long_factor")}}
    return spelled | {"rope_scaling": rope}


def _own_names(section: Section) -> dict[str, str]:
    return next((names for start, names in _OWN_NAMES.items() if str(section.get("model_type")).startswith(start)), {})


def _mapping(value: Any) -> Section:
    return dict(value) if isinstance(value, Mapping) else {}


def _models_in(section: Section) -> Iterator[Section]:
    """Yields a config and, at any depth, the configs of its parts."""
    yield section
    for key, value in section.items():
        if isinstance(value, dict) and key.endswith(("_config", "encoder", "decoder")):
            yield from _models_in(value)

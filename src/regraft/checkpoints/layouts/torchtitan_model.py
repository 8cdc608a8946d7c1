"""Renames a model from Meta's tensor names, which torchtitan uses, to transformers' names for Llama or Qwen3."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from regraft.checkpoints.weights.index import Weights
from regraft.checkpoints.weights.tensors import Tensor
from regraft.checkpoints.weights.views import Unshuffled, query_key_value, unstacked
from regraft.core.errors import InputError

METAS_EMBEDDING = "tok_embeddings.weight"

# By model type, whether torchtitan's RoPE rotates neighbouring rows together. transformers' pairs the two halves of a
# head.
_TURNS_NEIGHBOURS = {"llama": True, "mistral": True, "qwen3": False, "qwen3_moe": False}
_OUTSIDE_THE_LAYERS = {
    METAS_EMBEDDING: "model.embed_tokens.weight",
    "norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
    "lm_head.weight": "lm_head.weight",
}
_RENAMED = {
    "attention_norm.weight": "input_layernorm.weight",
    "ffn_norm.weight": "post_attention_layernorm.weight",
    "attention.wv.weight": "self_attn.v_proj.weight",
    "attention.wo.weight": "self_attn.o_proj.weight",
    "attention.q_norm.weight": "self_attn.q_norm.weight",
    "attention.k_norm.weight": "self_attn.k_norm.weight",
    "feed_forward.router.gate.weight": "mlp.gate.weight",
    "moe.router.gate.weight": "mlp.gate.weight",
}
_PROJECTIONS = {"1": ["gate"], "3": ["up"], "2": ["down"], "13": ["gate", "up"]}
_FEED_FORWARD = re.compile(r"(?:feed_forward|moe)\.(\w*experts\.)?w(1|2|3|13)(?:\.weight|_[A-Z]+)?")
_LAYER = re.compile(r"layers\.([0-9]+)\.(?:_checkpoint_wrapped_module\.|_orig_mod\.)*(.+)")
_COMPUTED = re.compile(r"freqs(_cis)?$|rope[._]cache$|tokens_per_expert")


def in_transformers_names(weights: Weights, config: dict[str, Any], subject: object) -> Weights:
    """Returns a torchtitan checkpoint's `weights` under the tensor names that transformers uses.

    `config` is the base model's config, because the checkpoint does not record its number of attention heads.
    """
    model_type, fix = config.get("model_type"), "Convert it with torchtitan's own script, or set last_save_in_hf."
    if not config:
        raise InputError(
            f"{subject}: has torchtitan's tensor names, which cannot be read without a config. "
            "Add --base B to use the base model's config."
        )
    if model_type not in _TURNS_NEIGHBOURS:
        known = ", ".join(_TURNS_NEIGHBOURS)
        raise InputError(f"{subject}: has torchtitan's names, which are known for {known}, not {model_type}. {fix}")
    tensors: dict[str, Tensor] = {}
    for name, tensor in weights.tensors.items():
        try:
            if found := _LAYER.fullmatch(name):
                renamed = _in_layer(found[2].replace("qkv_linear.", ""), tensor, config)
                tensors |= {f"model.layers.{found[1]}.{new}": part for new, part in renamed}
            elif not _COMPUTED.search(name):
                tensors[_OUTSIDE_THE_LAYERS[name]] = tensor
        except (LookupError, TypeError, ValueError, ZeroDivisionError):
            raise InputError(
                f"{subject}: {name} has no place in the base's {model_type}. Is it of another model? If not: {fix}"
            ) from None
    return replace(weights, tensors=tensors, config=config)


def _in_layer(name: str, tensor: Tensor, config: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    heads = config["num_attention_heads"]
    groups = config.get("num_key_value_heads") or heads
    if name in _RENAMED:
        yield _RENAMED[name], tensor
    elif name == "attention.wqkv.weight":
        for letter, part in zip("qkv", query_key_value(tensor, heads, groups), strict=True):
            yield from _in_layer(f"attention.w{letter}.weight", part, config)
    elif name in ("attention.wq.weight", "attention.wk.weight"):
        rows = tensor.shape[0] // (heads if "wq" in name else groups)
        is_shuffled = _TURNS_NEIGHBOURS[config["model_type"]]
        yield f"self_attn.{name[11]}_proj.weight", Unshuffled(tensor, rows) if is_shuffled else tensor
    elif found := _FEED_FORWARD.fullmatch(name):
        if found[1] not in (None, "experts.", "routed_experts."):
            raise LookupError(name)
        experts = (
            {f"mlp.experts.{number}": expert for number, expert in enumerate(unstacked(tensor))} if found[1] else {}
        )
        for module, matrix in (experts or {"mlp": tensor}).items():
            if found[2] == "13" and (len(matrix.shape), matrix.shape[0]) != (3, 2):
                raise ValueError(name)
            parts = unstacked(matrix) if found[2] == "13" else [matrix]
            yield from zip(
                (f"{module}.{projection}_proj.weight" for projection in _PROJECTIONS[found[2]]), parts, strict=True
            )
    elif not _COMPUTED.search(name):
        raise LookupError(name)

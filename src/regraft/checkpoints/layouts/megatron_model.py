"""Reads a Megatron GPT model as its equivalent in transformers: Llama if it is dense, and Glm4Moe if it has experts."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regraft.checkpoints.layouts.megatron_arguments import VARIABLE, unexplained
from regraft.checkpoints.weights import dcp
from regraft.checkpoints.weights.dtypes import F32
from regraft.checkpoints.weights.index import Weights
from regraft.checkpoints.weights.pickles import read_torch_file
from regraft.checkpoints.weights.tensors import SourceFile, Tensor, Tensors
from regraft.checkpoints.weights.views import Zeros, part_of, query_key_value, unstacked
from regraft.core.errors import InputError
from regraft.core.formatting import few

END_MARKER = "metadata.json"

_OUTSIDE_THE_LAYERS = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": "lm_head.weight",
}
_RENAMED = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",  # Transformer Engine's name in a layer of experts.
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
}
_FEED_FORWARD = re.compile(r"(mlp|mlp\.shared_experts|mlp\.experts\.experts)\.linear_fc([12])\.weight")
_LAYER = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.+)")


class _NoEquivalentError(Exception):
    pass


def is_megatron(folder: Path) -> bool:
    return (folder / END_MARKER).is_file() and ((folder / dcp.METADATA).exists() or any(folder.glob("*.distcp")))


def model_tensors(entries: dict[str, Any]) -> Tensors:
    tensors = {name: entry for name, entry in entries.items() if isinstance(entry, Tensor)}
    return {
        name: tensor for name, tensor in tensors.items() if not re.search(r"optimizer|_extra_state|^rng_state", name)
    }


def saved_arguments(folder: Path, entries: dict[str, Any]) -> dict[str, Any]:
    """Returns the command-line arguments of the Megatron run that saved the checkpoint in `folder`, by name.

    megatron-core 0.17 keeps them in common.pt, and 0.21 among the shards.
    """
    try:
        if (folder / "common.pt").is_file():
            common = read_torch_file(SourceFile(folder / "common.pt"), stand_ins=True)
        else:
            (common,) = entries["common_state/shard_0_1"].content
        return dict(common["args"].state)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise InputError(
            f"{folder}: has no saved arguments of its Megatron run, in common.pt or among its shards. "
            "Copy the checkpoint again."
        ) from None


def read_equivalent(folder: Path) -> Weights:
    """Returns a Megatron checkpoint's weights and config, converted to the equivalent model in transformers.

    Raises InputError if transformers has no architecture that computes the same as the Megatron model.
    """
    entries = dcp.read_dcp(folder)
    arguments, stored = saved_arguments(folder, entries), model_tensors(entries)
    try:
        if differing := unexplained(arguments):
            raise _NoEquivalentError(few((f"{name}={arguments[name]}" for name in differing), 5))
        tensors = dict(_renamed(stored, arguments))
        config = _config(tensors, arguments)
    except (_NoEquivalentError, LookupError, ValueError, TypeError, ZeroDivisionError) as error:
        cause = (
            error if isinstance(error, _NoEquivalentError) else f"tensors that its arguments do not explain ({error!r})"
        )
        advice = ""
        if unexplained(arguments):
            advice = f" If an argument does not change what the model computes, name it in {VARIABLE}."
        raise InputError(
            f"{folder}: a Megatron model with {cause} has no equivalent in transformers. regraft reads GPT models with "
            f"RMSNorm, SwiGLU, RoPE, no biases, and sigmoid routing. Convert others with Megatron's own tools.{advice}"
        ) from None
    return Weights(tensors, {}, f"Megatron's shards, as {config['architectures'][0]}", config)


def _renamed(stored: Tensors, arguments: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in stored.items():
        if name in _OUTSIDE_THE_LAYERS:
            yield _OUTSIDE_THE_LAYERS[name], tensor
        elif found := _LAYER.fullmatch(name):
            # Layers that are all alike are stacked in one tensor.
            for layer, part in [(int(found[1]), tensor)] if found[1] else enumerate(unstacked(tensor)):
                yield from (
                    (f"model.layers.{layer}.{new}", renamed) for new, renamed in _in_layer(found[2], part, arguments)
                )
        else:
            raise _NoEquivalentError(f"the tensor {name}")


def _in_layer(name: str, tensor: Tensor, arguments: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    if name in _RENAMED:
        yield _RENAMED[name], tensor
    elif name == "self_attention.linear_qkv.weight":
        parts = query_key_value(tensor, arguments["num_attention_heads"], _groups(arguments))
        yield from zip((f"self_attn.{letter}_proj.weight" for letter in "qkv"), parts, strict=True)
    elif found := _FEED_FORWARD.fullmatch(name):
        experts = enumerate(unstacked(tensor)) if found[1].endswith(".experts") else None
        modules = {f"mlp.experts.{number}": expert for number, expert in experts} if experts else {found[1]: tensor}
        for module, matrix in modules.items():
            if found[2] == "2":
                yield f"{module}.down_proj.weight", matrix
                continue
            half = (matrix.shape[0] // 2, matrix.shape[1])
            yield f"{module}.gate_proj.weight", part_of(matrix, 0, half)
            yield f"{module}.up_proj.weight", part_of(matrix, matrix.count // 2, half)
    else:
        raise _NoEquivalentError(f"the tensor {name}")


def _groups(arguments: dict[str, Any]) -> int:
    return int(arguments["num_query_groups" if arguments.get("group_query_attention") else "num_attention_heads"])


def _config(tensors: Tensors, arguments: dict[str, Any]) -> dict[str, Any]:
    vocabulary, hidden = tensors["model.embed_tokens.weight"].shape
    dense = tensors.get("model.layers.0.mlp.up_proj.weight")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocabulary,  # This includes Megatron's padding.
        "hidden_size": hidden,
        "intermediate_size": dense.shape[0] if dense else arguments["ffn_hidden_size"],
        "num_hidden_layers": arguments["num_layers"],
        "num_attention_heads": arguments["num_attention_heads"],
        "num_key_value_heads": _groups(arguments),
        "head_dim": tensors["model.layers.0.self_attn.k_proj.weight"].shape[0] // _groups(arguments),
        "hidden_act": "silu",
        "attention_bias": False,
        "max_position_embeddings": arguments["max_position_embeddings"],
        "rms_norm_eps": arguments.get("layernorm_epsilon") or arguments.get("norm_epsilon") or 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": float(arguments["rotary_base"])},
        "tie_word_embeddings": "lm_head.weight" not in tensors,
    }
    return config | (_with_experts(tensors, arguments, hidden) if arguments.get("num_experts") else {})


def _with_experts(tensors: Tensors, arguments: dict[str, Any], hidden: int) -> dict[str, Any]:
    """Returns the settings of transformers' Glm4Moe config that describe a Megatron mixture of experts.

    It also adds to `tensors`, filled with zeros, the tensors that Glm4Moe needs and the Megatron model lacks.
    """
    layers = [f"model.layers.{number}.mlp" for number in range(arguments["num_layers"])]
    sparse = [layer for layer in layers if f"{layer}.gate.weight" in tensors]
    top, groups = arguments["moe_router_topk"], arguments.get("moe_router_num_groups") or 1
    top_groups = arguments.get("moe_router_group_topk") or 1
    width = tensors[f"{sparse[0]}.experts.0.up_proj.weight"].shape[0]
    shared = arguments.get("moe_shared_expert_intermediate_size") or 0
    for is_different, cause in (
        (arguments["moe_router_score_function"] != "sigmoid", f"{arguments['moe_router_score_function']} routing"),
        (arguments.get("moe_router_load_balancing_type") in ("sinkhorn", ["sinkhorn"]), "sinkhorn routing"),
        (sparse != layers[-len(sparse) :], "dense layers between those with experts"),
        (groups > 1 and top // top_groups != 2, "expert groups that are not scored by their best two"),
        (shared % width, "shared experts of another width"),
    ):
        if is_different:
            raise _NoEquivalentError(cause)
    for layer in sparse:
        router = tensors[f"{layer}.gate.weight"]
        tensors.setdefault(f"{layer}.gate.e_score_correction_bias", Zeros(F32, router.shape[:1], router.origin))
        for name, shape in (("gate", (0, hidden)), ("up", (0, hidden)), ("down", (hidden, 0))):
            tensors.setdefault(f"{layer}.shared_experts.{name}_proj.weight", Zeros(router.dtype, shape, router.origin))
    return {
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "partial_rotary_factor": 1.0,  # Glm4Moe's default is 0.5.
        "use_qk_norm": False,
        "n_routed_experts": arguments["num_experts"],
        "num_experts_per_tok": top,
        "moe_intermediate_size": width,
        "n_shared_experts": shared // width,
        "first_k_dense_replace": len(layers) - len(sparse),
        "n_group": groups,
        "topk_group": top_groups,
        "norm_topk_prob": top > 1,
        "routed_scaling_factor": float(arguments.get("moe_router_topk_scaling_factor") or 1),
    }

"""Finds a model's number of parameters and its dimensions, without loading its weights."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from regraft.checkpoints.layouts.model_files import ADAPTER_CONFIG, CONFIG, TOKENIZER_FILES
from regraft.checkpoints.text_model import towers_of
from regraft.checkpoints.weights.index import open_weights
from regraft.core import hub
from regraft.core.errors import InputError, UsageError
from regraft.core.storage import read_json
from regraft.graft.conversion import empty_model, empty_text_model
from regraft.graft.model_config import setting
from regraft.train.builtin.freezing import frozen_in
from regraft.train.builtin.lora import LoraSettings, adapted_layers, linear_layers
from regraft.train.estimates.workload import ModelSize


def measure_model(name: str, freeze: Sequence[str] = (), lora: LoraSettings | None = None) -> ModelSize:
    """Returns a model's size: from its config if transformers knows the architecture, else from its files' headers."""
    folder = hub.locate(name, weights=False)
    if not (folder / CONFIG).is_file():
        is_adapter = (folder / ADAPTER_CONFIG).exists()
        fix = "It is an adapter: name its base model." if is_adapter else "Check model.base."
        raise InputError(f"{folder}: has no {CONFIG}, so it is not a model. {fix}")
    config = read_json(folder / CONFIG)
    model, lora = empty_text_model(config) or empty_model(config), lora or LoraSettings()
    tied = frozen = routed = linear = adapter = 0
    if model is None:
        shapes = [tensor.shape for tensor in open_weights(hub.locate(name)).tensors.values()]
    else:
        shapes = [tuple(weight.shape) for weight in model.parameters()]
        with suppress(UsageError):  # The back end's own check reports a pattern that matches no tensor.
            untrained = {id(tensor): tensor for tensor in (*frozen_in(model, freeze), *towers_of(model))}.values()
            frozen = sum(tensor.numel() for tensor in untrained)
            adapter = lora.rank * sum(
                sum(layer.weight.shape) for layer in adapted_layers(model, lora, untrained).values()
            )
        linear = sum(layer.weight.numel() for layer in linear_layers(model).values())
        routed = sum(tensor.numel() for name, tensor in model.named_parameters() if ".experts." in name)
        tied = sum(weight.numel() for _, weight in model.named_parameters(remove_duplicate=False)) - sum(
            map(math.prod, shapes)
        )

    def number(*keys: str) -> int:
        return next((value for key in keys if isinstance(value := setting(config, key), int)), 0)

    hidden = number("hidden_size", "n_embd", "d_model")
    width = number("moe_intermediate_size", "intermediate_size", "n_inner") or 4 * hidden
    experts = (number("num_experts_per_tok") or 1) + number("n_shared_experts")
    choices = number("num_experts", "num_local_experts", "n_routed_experts") or 1
    heads = number("num_attention_heads", "n_head") or 1
    head_width = number("head_dim") or hidden // heads
    return ModelSize(
        parameters=sum(map(math.prod, shapes)),
        layers=number("num_hidden_layers", "n_layer", "num_layers"),
        hidden=hidden,
        active_width=width * experts + number("shared_expert_intermediate_size"),
        vocabulary=number("vocab_size"),
        tied_parameters=tied,
        idle_parameters=routed * max(choices - number("num_experts_per_tok"), 0) // choices,
        frozen_parameters=frozen,
        query_width=heads * head_width,
        key_width=(number("num_key_value_heads") or heads) * head_width,
        has_head_norms=model is not None and any(name.endswith(".q_norm") for name, _ in model.named_modules()),
        vocabulary_layers=_vocabulary_layers(model, bool(tied)) if model else (),
        linear_parameters=linear,
        adapter_parameters=adapter,
        largest_tensor=max(map(math.prod, shapes)),
        factored_states=sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in shapes),
        side_file_bytes=sum(path.stat().st_size for file in TOKENIZER_FILES if (path := folder / file).is_file()),
    )


def _vocabulary_layers(model: Any, is_tied: bool) -> tuple[str, ...]:
    layers = [model.get_input_embeddings(), None if is_tied else model.get_output_embeddings()]
    return tuple(name.rpartition(".")[2] for name, layer in model.named_modules() if layer in layers)

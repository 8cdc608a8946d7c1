"""Loads the model that the built-in trainer trains: whole, or as a frozen base under a LoRA adapter."""

import logging
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from regraft.checkpoints.text_model import auto_class, towers_of
from regraft.core.errors import InputError
from regraft.train.builtin.freezing import frozen_in
from regraft.train.builtin.lora import LoraSettings, adapted_layers
from regraft.train.builtin.spec import TrainerSpec


def model_to_train(spec: TrainerSpec, arguments: Any) -> Any:
    """Returns the model, in which only the tensors that are to be trained need a gradient."""
    model = _loaded(spec, arguments)
    model.generation_config = _savable(model.generation_config)
    # Flash attention keeps packed documents apart only in a batch of one sequence. torch's own attention takes a mask,
    # with a fused kernel on a GPU and on a CPU.
    if "flash" in str(model.config._attn_implementation):
        model.set_attn_implementation("sdpa")
    # A tower gets no gradient from text, and DDP raises for a tensor that needs one and gets none.
    frozen = [*frozen_in(model, spec.freeze), *(towers_of(model) if spec.freezes_towers else ())]
    for tensor in frozen:
        tensor.requires_grad_(False)
    if spec.lora is None:
        return model
    adapted = with_adapter(model, spec.lora, frozen, under_autocast=arguments.bf16 or arguments.fp16)
    name, _, revision = (spec.base_name, "", "") if spec.base_name.startswith("/") else spec.base_name.partition("@")
    adapted.active_peft_config.base_model_name_or_path, adapted.active_peft_config.revision = name, revision or None
    if spec.start:
        adapted.load_adapter(spec.start, adapted.active_adapter, is_trainable=True)
    return adapted


def with_adapter(model: Any, settings: LoraSettings, frozen: list[Any], *, under_autocast: bool) -> Any:
    """Returns the model under a new adapter. The adapter is in fp32, whatever the dtype of the base."""
    _import_bitsandbytes()
    import peft

    layers = adapted_layers(model, settings, frozen)
    alpha: Any = settings.alpha_in_force
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        target_modules=list(layers),
        fan_in_fan_out=not all(isinstance(layer, torch.nn.Linear) for layer in layers.values()),
    )
    adapted: Any = peft.get_peft_model(model, config)
    # Before each save, peft would ask the hub whether the base's vocabulary has grown.
    adapted.save_pretrained = partial(adapted.save_pretrained, save_embedding_layers=False)
    # peft would put an empty model card, with the base's local path in it, into every checkpoint.
    adapted.create_or_update_model_card = lambda folder: None
    for module in adapted.modules():
        # peft would copy each layer's input to fp32, only for autocast to copy it back.
        if under_autocast and hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False
        # At the first validation, bitsandbytes would repack the weights into a form that has no backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return adapted


def _loaded(spec: TrainerSpec, arguments: Any) -> Any:
    dtype = getattr(torch, spec.weights_dtype)
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": spec.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(spec.base, trust_remote_code=spec.trust_remote_code)
    # Trainer's own resume skips, with only a warning, tensors whose names differ on disk: every mixture of experts.
    weights = spec.resume if spec.resume and not arguments.deepspeed else spec.start or spec.base
    if spec.lora:
        weights = spec.base
    if spec.lora and spec.lora.quantize:
        _import_bitsandbytes()
        options["device_map"] = {"": arguments.device}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    if spec.from_scratch and weights == spec.base:
        return auto_class(config).from_config(config, **options)
    model, loading = auto_class(config).from_pretrained(weights, output_loading_info=True, **options)
    if missing := sorted(loading["missing_keys"]):
        raise InputError(
            f"{weights}: lacks {', '.join(missing[:3])}, which would start from random values. "
            "Check that the model's weights are complete, and match its config.json."
        )
    return model


def _import_bitsandbytes() -> None:
    """Imports bitsandbytes, which peft does too, without letting it fetch code from the hub.

    On some CPUs it would download a kernel that only inference uses, and warn if it cannot.
    """
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    fetcher, modules["kernels"] = modules.get("kernels"), None  # None makes its import fail.
    try:
        import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if fetcher:
            modules["kernels"] = fetcher


def _savable(generation: Any) -> Any:
    """Returns a generation config that transformers will save.

    transformers loads settings such as `temperature` without `do_sample`, but refuses to save them.
    """
    try:
        generation.validate(strict=True)
    except ValueError:
        ids = {name: value for name, value in generation.to_diff_dict().items() if name.endswith("_token_id")}
        return type(generation)(**{name: value for name, value in ids.items() if value != -1})
    return generation

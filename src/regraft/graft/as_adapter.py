"""Writes the graft of a LoRA adapter as an adapter for the instruct model.

With an update U that was trained on the base B, the graft is (B + U) + (I − B), which is I + U. The mean of several
updates is one update whose rank is the sum of theirs.
"""

import json
from collections.abc import Iterator

import safetensors.torch
import torch

from regraft.checkpoints.layouts.model_files import ADAPTER_CONFIG, CONFIG
from regraft.checkpoints.weights.low_rank import LowRank, floats
from regraft.checkpoints.weights.tensors import Tensor
from regraft.core.errors import InputError
from regraft.core.formatting import few
from regraft.core.storage import json_bytes
from regraft.graft.config.spelling import rope_of
from regraft.graft.lora import split_adapter
from regraft.graft.manifest import Report
from regraft.graft.model_config import sections
from regraft.graft.names import is_vocabulary
from regraft.graft.options import kind_of
from regraft.graft.plan import Plan, is_adapter
from regraft.graft.sources import Source

_WEIGHTS = "adapter_model.safetensors"


def plan_adapter(graft: Plan) -> Plan:
    """Plans the adapter that turns the instruct model into `graft`. Raises InputError, with why, if there is none."""
    checkpoints = [source for role, source in graft.sources.items() if kind_of(role) == "checkpoint"]
    if reasons := [*_objections_to_weights(checkpoints)] or [*_objections_to_settings(graft)]:
        raise InputError(f"{checkpoints[0].location}: its graft is no adapter. {' '.join(reasons)}")
    by_layer: dict[str, list[LowRank]] = {}
    for checkpoint in checkpoints:
        for name, update in split_adapter(checkpoint)[0].items():
            by_layer.setdefault(name.removesuffix(".weight"), []).append(update)
    # vLLM takes one rank for all layers.
    rank = max(sum(update.rank for update in updates) for updates in by_layer.values())
    is_transposed = bool(checkpoints[0].json(ADAPTER_CONFIG).get("fan_in_fan_out"))
    share, factors = graft.options.domain_scale / len(checkpoints), {}
    for layer, updates in by_layer.items():
        left = torch.cat([_matrix(update.left) * (update.scale * share) for update in updates], 1)
        right = torch.cat([_matrix(update.right) for update in updates])
        left, right = (right.T, left.T) if is_transposed else (left, right)
        padding = rank - len(right)
        factors[f"base_model.model.{layer}.lora_A.weight"] = torch.nn.functional.pad(right, (0, 0, 0, padding))
        factors[f"base_model.model.{layer}.lora_B.weight"] = torch.nn.functional.pad(left, (0, padding))
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": _name_of(graft.sources["instruct"]),
        "r": rank,
        "lora_alpha": rank,  # Every scale is in the factors.
        "target_modules": _targets(checkpoints, list(by_layer)),
        "fan_in_fan_out": is_transposed,
        "bias": "none",
        "inference_mode": True,
    }
    weights = safetensors.torch.save({name: factor.contiguous() for name, factor in factors.items()}, {"format": "pt"})
    files = {ADAPTER_CONFIG: json_bytes(settings), _WEIGHTS: weights}
    return Plan(
        "adapter", graft.sources, graft.inputs, graft.options, [], files, Report(warnings=graft.report.warnings)
    )


def _objections_to_weights(checkpoints: list[Source]) -> Iterator[str]:
    for checkpoint in checkpoints:
        if not is_adapter(checkpoint, checkpoint.weights()):
            yield "Training changed its weights themselves. Only a run with train.lora gives an adapter."
            return
        updates, whole = split_adapter(checkpoint)
        if trained := sorted({*whole, *filter(is_vocabulary, updates)}):
            yield f"Training also changed {few(trained)}, which an adapter for a server cannot hold. Serve the graft."
            return


def _objections_to_settings(graft: Plan) -> Iterator[str]:
    options, instruct = graft.options, graft.sources.get("instruct")
    if instruct is None:
        yield "An adapter needs the instruct model under it. Name that model with --instruct, and its base with --base."
        return
    if options.scale != 1:
        yield (
            f"It adds the residual at scale {options.scale:g}, and the instruct model has it at scale 1. "
            "Pass --scale 1 for the nearest graft that is an adapter."
        )
    if options.plus:
        yield "It adds further residuals, which the instruct model lacks. Pass --set 'graft.plus=[]'."
    if options.rules:
        yield "Its rules treat some tensors apart from the others. Pass --set 'graft.rules=[]'."
    if graft.report.partial:
        yield "Some of its tensors get no residual, so they are not the instruct model's."
    ours, theirs = (sections(config)[-1] for config in (json.loads(graft.side_files[CONFIG]), instruct.model_config()))
    if rope_of(ours) != rope_of(theirs):
        yield "It has the base's RoPE settings, and the instruct model has others. Pass --rope instruct to take those."


def _targets(checkpoints: list[Source], layers: list[str]) -> list[str] | str:
    """Returns peft's `target_modules`: as training saved them, if all checkpoints agree, or else each layer's name."""
    saved = [checkpoint.json(ADAPTER_CONFIG) for checkpoint in checkpoints]
    first = saved[0].get("target_modules")
    is_narrowed = any(settings.get(key) for settings in saved for key in ("layers_to_transform", "exclude_modules"))
    if isinstance(first, list) and not is_narrowed and all({*other["target_modules"]} == {*first} for other in saved):
        return sorted(first)
    return sorted(layers)


def _name_of(instruct: Source) -> str:
    """Returns the instruct model's name as transformers takes it: a path, or a hub id without its revision."""
    return instruct.location if instruct.location.startswith("/") else instruct.location.partition("@")[0]


def _matrix(tensor: Tensor) -> torch.Tensor:
    return floats(tensor, 0, tensor.count).reshape(tensor.shape)

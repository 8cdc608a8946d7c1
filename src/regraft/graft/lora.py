"""Reads a LoRA adapter as a checkpoint: the base model's tensors, with the adapter's updates added as they are read."""

import math
import re
from typing import Any

from regraft.checkpoints.layouts.model_files import ADAPTER_CONFIG
from regraft.checkpoints.weights.index import open_weights
from regraft.checkpoints.weights.low_rank import LowRank, Sum
from regraft.checkpoints.weights.tensors import Tensor, Tensors
from regraft.checkpoints.weights.views import StridedView
from regraft.core.errors import InputError
from regraft.core.formatting import few, shape_text
from regraft.graft.model_config import is_tied
from regraft.graft.names import is_vocabulary, plain_names
from regraft.graft.sources import Source, open_tensors

_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?A(\.weight)?")
_NOT_A_PLAIN_SUM = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
)
_LEAVE_THE_BASE_ALONE = (True, False, None, "gaussian", "eva", "orthogonal")
_FIX = "Merge the adapter into its base model with peft's merge_and_unload, and graft the merged model."


def adapted_base(adapter: Source, base: Source | None) -> Tensors:
    """Returns the base's tensors with the adapter applied.

    Raises InputError for an adapter that is not a plain LoRA.
    """
    settings = adapter.json(ADAPTER_CONFIG)
    unusual = [key for key in _NOT_A_PLAIN_SUM if settings.get(key)]
    if settings.get("peft_type") != "LORA":
        unusual.append("peft_type")
    if settings.get("init_lora_weights") not in _LEAVE_THE_BASE_ALONE:
        unusual.append("init_lora_weights")
    if unusual:
        raise InputError(f"{adapter.folder / ADAPTER_CONFIG}: is not a plain LoRA, because of {few(unusual)}. {_FIX}")
    if base is None:
        raise InputError(f"{adapter.folder}: is a LoRA adapter, so the graft needs the model under it. Add --base B.")
    tensors, config = open_tensors(base.with_weights(), "base"), base.model_config()
    updates, whole = split_adapter(adapter)
    changes = {"updates": Tensors(updates), "whole": whole}
    if is_tied(config) and any(map(is_vocabulary, changes["whole"])):
        tensors |= _untied_heads(tensors, changes["whole"], config, settings)
    if any(name not in tensors for found in changes.values() for name in found):
        from regraft.graft.conversion import in_one_spelling

        tensors, changes = in_one_spelling(tensors, changes, config)
    strays = [name for found in changes.values() for name in found if name not in tensors]
    # A tied matrix serves as both embedding and head, and cannot hold an update that training gave to only one of them.
    strays += [name for name in changes["updates"] if is_tied(config) and is_vocabulary(name)]
    if strays:
        raise InputError(f"{adapter.folder}: {few(strays)} has no place of its own in {base.location}. {_FIX}")
    tensors |= changes["whole"]
    for name, update in changes["updates"].items():
        if update.shape != tensors[name].shape:
            shapes = f"{shape_text(update.shape)}, and the base's is {shape_text(tensors[name].shape)}"
            raise InputError(
                f"{adapter.folder}: this LoRA adapter's update of {name} is {shapes}. "
                "Was the adapter trained on another model? Name that model with --base."
            )
        tensors[name] = Sum(tensors[name], update)
    return tensors


def _untied_heads(base: Tensors, whole: Tensors, config: dict[str, Any], settings: dict[str, Any]) -> Tensors:
    """Returns, by name, the output heads that a LoRA adapter has untied from the embedding, with the base's values.

    peft trains a copy of each module in `modules_to_save`. So if only one of a tied embedding and head is listed there,
    the other keeps the base model's values.
    """
    from regraft.graft.conversion import tied_names

    copied = () if settings.get("ensure_weight_tying") else settings.get("modules_to_save") or ()
    return {
        head: base[embedding]
        for head, embedding in tied_names(config).items()
        if embedding in base and (head in whole or embedding.removesuffix(".weight").endswith(tuple(copied)))
    }


def split_adapter(adapter: Source) -> tuple[dict[str, LowRank], Tensors]:
    """Returns the adapter's low-rank updates, and the tensors that it trained or saved whole."""
    settings, stored = adapter.json(ADAPTER_CONFIG), plain_names(open_weights(adapter.folder).tensors)
    rest = {
        name.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor for name, tensor in stored.items()
    }
    updates: dict[str, LowRank] = {}
    for found in list(filter(None, map(_FACTOR.fullmatch, rest))):
        module, is_embedding = found[1], bool(found[2])
        right, left = rest.pop(found[0]), rest.pop(f"{module}.lora_{found[2] or ''}B{found[3] or ''}", None)
        if not left or len(right.shape) != 2 or left.shape[1:] != right.shape[:1] or not right.count:
            raise InputError(f"{right.origin}: the factors of {module} are not two matrices that fit. {_FIX}")
        scale = _scale(adapter, settings, module, right.shape[0])
        if is_embedding or settings.get("fan_in_fan_out"):
            left, right = _transposed(right), _transposed(left)
        updates[f"{module}.weight"] = LowRank(left, right, scale)
    return updates, rest


def _scale(adapter: Source, settings: dict[str, Any], module: str, rank: int) -> float:
    try:
        patterns = (settings.get("alpha_pattern") or {}).items()
        alpha = next(
            (value for key, value in patterns if re.match(rf"(.*\.)?({key})$", module)), settings["lora_alpha"]
        )
        return float(alpha) / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    except (KeyError, TypeError, ValueError, AttributeError, re.error):
        raise InputError(
            f"{adapter.folder / ADAPTER_CONFIG}: gives no lora_alpha for {module}. "
            "Add the lora_alpha that the adapter was trained with to this file."
        ) from None


def _transposed(matrix: Tensor) -> Tensor:
    return StridedView(matrix, 0, matrix.shape[::-1], (1, matrix.shape[1]))

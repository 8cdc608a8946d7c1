"""Tells from a tensor's name what part the tensor plays in its model."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import NamedTuple

from regraft.checkpoints.weights.tensors import Tensor
from regraft.core.errors import InputError

# torch.compile and activation checkpointing can wrap any submodule; the others wrap only the whole model.
_WRAPPERS = re.compile(
    r"^(module\.|_orig_mod\.|model_state\.|_forward_module\.|_fsdp_wrapped_module\.)+"
    r"|(?<=\.)(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)
_INPUT_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|embed_tokens_per_layer|embed_in|wte|shared|word_embeddings|tok_embeddings|tokens_embed"
    r"|embeddings|embedding|embed)\.weight$"
)
_HEAD = re.compile(r"((^|\.)(lm_head|embed_out|output_layer|output_projection)(\.\w+)?|^output|^head)\.(weight|bias)$")
_MAY_PASS_THROUGH = re.compile(
    r"(^|\.)(\w*embed\w*|wpe|\w*head|score|classifier|\w*norm\w*|relative_attention_bias)(\.weight|\.bias)?$"
)
# Older saves hold these buffers. A model computes them anew when it is built.
_COMPUTED_BUFFER = re.compile(
    r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask|(attn|attention)\.bias|_extra_state)$"
)
# Some releases of transformers save a tower under the language model's prefix, and no release loads it from there.
_MISPLACED_TOWER = re.compile(r"language_model\.(visual|vision_tower|vision_model|audio_tower|multi_modal_projector)\.")
_LAYER_LISTS = ("layers", "layer", "blocks", "block", "h")


def without_wrappers(name: str) -> str:
    """Returns a name without the parts that wrappers such as DDP and torch.compile add.

    A cheap test comes before the regular expression, because a model can have a hundred thousand names.
    """
    return _WRAPPERS.sub("", name) if "._" in name or name.startswith(("_", "module", "model_")) else name


def plain_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors under their names without wrappers. Raises InputError if two names become the same."""
    plain: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        plain_name = without_wrappers(name)
        if plain.setdefault(plain_name, tensor) is not tensor:
            raise InputError(f"{tensor.origin}: holds {plain_name} twice, under different prefixes. Save one model.")
    return plain


class _Role(NamedTuple):
    is_head: bool
    is_vocabulary: bool
    is_computed_buffer: bool
    may_pass_through: bool


@lru_cache(maxsize=4096)
def _role_of_ending(*parts: str) -> _Role:
    ending = ".".join(parts)
    head, embedding, computed, passing = (
        pattern.search(ending) is not None for pattern in (_HEAD, _INPUT_EMBEDDING, _COMPUTED_BUFFER, _MAY_PASS_THROUGH)
    )
    return _Role(head, head or embedding, computed, head or embedding or computed or passing)


@lru_cache(maxsize=1 << 17)
def _role(name: str) -> _Role:
    """Returns whether a tensor is an embedding, a head or a computed buffer, and whether it may go without a residual.

    Only the last three parts of the tensor's name are looked at, so thousands of experts share one cached answer.
    """
    return _role_of_ending(*name.rsplit(".", 3)[-3:])


def is_head(name: str) -> bool:
    return _role(name).is_head


def is_vocabulary(name: str) -> bool:
    """True if the tensor has one row for each token."""
    return _role(name).is_vocabulary


def is_computed_buffer(name: str) -> bool:
    return _role(name).is_computed_buffer


def is_in_a_misplaced_tower(name: str) -> bool:
    return "language_model." in name and _MISPLACED_TOWER.search(name) is not None


def needs_residual(name: str, tensor: Tensor) -> bool:
    """True for a layer's weight matrix. A graft is partial if any such matrix gets no residual."""
    return len(tensor.shape) >= 2 and tensor.dtype.floating and not _role(name).may_pass_through


def in_absent_submodules(strays: Collection[str], present: Collection[str], extra_layers: range) -> set[str]:
    """Returns the tensor names in `strays` that are in a whole submodule, such as a vision tower, that a model lacks.

    `present` has the names of that model's tensors. `extra_layers` are the numbers of the multi-token-prediction
    layers, which some models append to the others.
    """
    if not strays:
        return set()
    modules = {tuple(parts[:depth]) for name in present for parts in [name.split(".")] for depth in range(len(parts))}
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in strays:
        parts = tuple(name.split("."))
        absent = next((parts[:depth] for depth in range(len(parts)) if parts[:depth] not in modules), parts)
        groups.setdefault(absent, []).append(name)
    return {name for module, names in groups.items() if _is_submodule(module, names, extra_layers) for name in names}


def _is_submodule(module: tuple[str, ...], names: list[str], extra_layers: range) -> bool:
    *parents, last = module
    if any(part.isdecimal() for part in parents) or last in _LAYER_LISTS:
        return False
    if last.isdecimal():
        return int(last) in extra_layers
    # A missing `norm.weight` or `lm_head.weight` is damage, not a missing submodule. A submodule has modules of its
    # own.
    return any(name.count(".") > len(module) for name in names)

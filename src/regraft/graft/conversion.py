"""Maps between a model's tensor names in memory and on disk, with transformers' own conversion table.

The table is a list of torch operations. They are run on tensors that have no values, and each operation is recorded as
a view, so that the values can later be streamed from their files.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion

from regraft.checkpoints.weights.tensors import Tensor, Tensors
from regraft.checkpoints.weights.views import Concatenation, StridedView
from regraft.core.errors import InputError
from regraft.graft.config.spelling import for_both_versions

_aten = torch.ops.aten


def in_one_spelling(
    target: Tensors, operands: dict[str, Tensors], config: dict[str, Any]
) -> tuple[Tensors, dict[str, Tensors]]:
    """Returns several models' tensors as `save_pretrained` would store them, with equal names for the same tensor.

    `target` is the model whose names are used, usually the checkpoint. `operands` are the other models, by role. For an
    architecture that transformers does not know, both are returned unchanged.
    """
    model = empty_model(config)
    if model is None:
        return target, operands
    spelling = _Spelling(model)
    target = spelling.as_on_disk(spelling.loadable(spelling.unwrapped(target)))
    names = {spelling.key(name): name for name in target}
    renamed = {}
    for role, operand in operands.items():
        tensors = spelling.as_on_disk(spelling.unwrapped(operand))
        # A multimodal operand may hold fused experts, while the target is only its language model. Those are converted
        # too.
        strays = {spelling.key(name): name for name in tensors if spelling.key(name) not in names}
        fused = {key: tensors[name] for key, name in strays.items() if key in spelling.only_in_memory}
        others = {name: tensor for name, tensor in tensors.items() if spelling.key(name) not in fused}
        tensors = others | spelling.as_on_disk(fused)
        renamed[role] = {names.get(spelling.key(name), name): tensor for name, tensor in tensors.items()}
        if len(renamed[role]) != len(tensors):
            raise _stored_twice(operand)
    return target, renamed


def _stored_twice(tensors: Tensors) -> InputError:
    origin = next(iter(tensors.values())).origin
    return InputError(f"{origin}: holds some tensors twice, under two spellings of their names. Save one model.")


def unfilled_parameters(config: dict[str, Any], names: Iterable[str]) -> list[str]:
    """Returns the parameters that transformers would fill with random values, if it loaded tensors with these names.

    The list is empty for a model that brings its own code, because that code may name its parameters differently.
    """
    if config.get("auto_map") or (model := empty_model(config)) is None:
        return []
    filled = _Spelling(model).filled_by(names)
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    filled |= {first for second, first in ties.items() if second in filled}
    filled |= {second for second, first in ties.items() if first in filled}
    optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return [
        name
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter.numel() and name not in filled and not any(re.search(pattern, name) for pattern in optional)
    ]


def tied_names(config: dict[str, Any]) -> dict[str, str]:
    """Maps the name of each tied tensor that is not saved, such as `lm_head.weight`, to the name it is saved under."""
    return dict(getattr(empty_model(config), "all_tied_weights_keys", None) or {})


def empty_model(config: dict[str, Any]) -> Any:
    """Returns the config's model with no weights, or None if transformers itself does not have the model's code."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        plain = for_both_versions(config)
        plain.pop("quantization_config", None)
        settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(plain)
        # FSDP and DeepSpeed saves can name a wrapper class here.
        named = getattr(transformers, (config.get("architectures") or ["unnamed"])[0], None)
        with torch.device("meta"):
            return (named or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)])._from_config(settings)
    # A model's constructor can raise anything for a user's config. The caller then reports the unmatched names.
    except Exception:
        return None
    finally:
        transformers.logging.set_verbosity(verbosity)


def empty_text_model(config: dict[str, Any]) -> Any:
    """Returns the config's model with no weights, as regraft loads it to train or to chat, or None if it cannot.

    That often leaves out a multimodal model's vision tower.
    """
    if model := empty_model(config | {"architectures": None}):
        return model
    whole = empty_model(config)
    return whole if whole and type(whole.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else None


class _Spelling:
    """Translates one architecture's tensor names between those that transformers uses in memory and on disk."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._in_memory = model.state_dict()
        self.only_in_memory = self._in_memory.keys() - revert_weight_conversion(model, dict(self._in_memory)).keys()
        steps = get_model_conversion_mapping(model)
        self._renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        self._converters = [step for step in steps if isinstance(step, WeightConverter)]

    def key(self, name: str) -> str:
        """Returns a key that is the same for a tensor's name in memory and for its names on disk."""
        name = self._loadable_name(name)
        return name if name in self._in_memory else self._renamed(name, [])[0]

    def loadable(self, tensors: Tensors) -> Tensors:
        """Returns the tensors under names that transformers finds when it loads them."""
        renamed = {self._loadable_name(name): tensor for name, tensor in tensors.items()}
        if len(renamed) != len(tensors):
            raise _stored_twice(tensors)
        return renamed

    def filled_by(self, names: Iterable[str]) -> set[str]:
        """Returns the names of the parameters that transformers would load from stored tensors with these `names`."""
        filled = set()
        targets = {source: step.target_patterns for step in self._converters for source in step.source_patterns}
        for name in names:
            key, source = self._renamed(name, self._converters)
            if key not in self._in_memory:
                filled.add(name)
            elif source is None:
                filled.add(key)
            else:  # A converter may split one stored tensor into several, and `key` names only the first.
                filled |= {key.replace(targets[source][0], target) for target in targets[source]}
        return filled

    def _loadable_name(self, name: str) -> str:
        """Returns `name` without a `language_model.` that would keep transformers from finding the tensor.

        A multimodal model's names have this prefix and its text model's do not. Some saves also put it before a tower's
        names.
        """
        alone = name.replace("language_model.", "", 1)
        if alone not in self._in_memory or name in self._in_memory:
            return name
        return name if self._renamed(name, [])[0] in self._in_memory else alone

    def _renamed(self, name: str, converters: list[Any]) -> tuple[str, str | None]:
        """Returns a stored tensor's name in memory, and the pattern of transformers' WeightConverter for it, if any."""
        prefix = self._model.base_model_prefix
        key, source = rename_source_key(name, self._renamings, converters, prefix, self._in_memory)
        return str(key), source

    def unwrapped(self, tensors: Tensors) -> Tensors:
        """Returns the tensors without the prefix that a wrapper, such as a Lightning module, puts before every name."""
        for depth in (1, 2) if self._in_memory.keys().isdisjoint(tensors) else ():
            inner = {name.split(".", depth)[-1]: tensor for name, tensor in tensors.items()}
            prefixes = {tuple(name.split(".")[:depth]) for name in tensors}
            if len(prefixes) == 1 and not self._in_memory.keys().isdisjoint(inner):
                return inner
        return tensors

    def as_on_disk(self, tensors: Tensors) -> Tensors:
        """Returns views of in-memory tensors that have the names and the layout used on disk."""
        if self.only_in_memory.isdisjoint(tensors):
            return tensors
        recorder = _Recorder()
        traced = {name: recorder.trace(tensor) for name, tensor in tensors.items() if name in self._in_memory}
        try:
            with recorder:
                reverted = revert_weight_conversion(self._model, traced)
            converted = {name: recorder.view_of(tensor) for name, tensor in reverted.items()}
        except Exception as error:
            raise InputError(
                f"{next(iter(tensors.values())).origin}: has the names that {type(self._model).__name__} uses in "
                f"memory, and they cannot be mapped to those on disk ({error}). Is it from another model? "
                "If not, load it with transformers and save it with save_pretrained."
            ) from error
        return converted | {name: tensor for name, tensor in tensors.items() if name not in traced}


class _Recorder(TorchDispatchMode):
    """Follows torch operations on tensors without values, and records each result as a view of the real tensors."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # The torch tensor is kept so that its storage's address is not used again.
        self._contents: dict[int, tuple[torch.Tensor, Tensor]] = {}

    def trace(self, content: Tensor) -> torch.Tensor:
        return self._remember(torch.empty(content.shape, device="meta"), content)

    def view_of(self, traced: torch.Tensor) -> Tensor:
        if traced.untyped_storage()._cdata not in self._contents:
            raise ValueError("the mapping does more than move values")
        content = self._contents[traced.untyped_storage()._cdata][1]
        if traced.shape == content.shape and traced.is_contiguous():
            return content
        return StridedView(content, int(traced.storage_offset()), tuple(traced.shape), traced.stride())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is _aten.clone.default:
            return self.trace(self.view_of(args[0]))
        if func in (_aten.cat.default, _aten.stack.default):
            parts = [self.view_of(part) for part in args[0]]
            if len({part.dtype for part in parts}) > 1:
                raise ValueError("tensors that are stored as one have different dtypes")
            return self.trace(Concatenation(parts, (args[1] if args[1:] else 0) % result.ndim, tuple(result.shape)))
        if func._schema.is_mutable:
            raise ValueError("the mapping changes values in place")
        return result

    def _remember(self, traced: torch.Tensor, content: Tensor) -> torch.Tensor:
        self._contents[traced.untyped_storage()._cdata] = (traced, content)
        return traced

"""Finds which tensors correspond in several models of one architecture, such as a checkpoint and its base model.

It goes by the tensors' names, by transformers' table of renamed tensors, and by which weights are tied.
"""

from dataclasses import dataclass
from typing import Any

from regraft.checkpoints.weights.samples import are_equal, look_alike
from regraft.checkpoints.weights.tensors import Tensors
from regraft.graft.model_config import is_tied
from regraft.graft.names import is_computed_buffer, is_head, is_in_a_misplaced_tower, is_vocabulary

_MOST_TIES = 16


@dataclass(frozen=True)
class Matched:
    """The tensors of several models, named so that corresponding tensors have the same name.

    `target` is the model whose names the written graft or residual gets: the checkpoint, or the instruct model.
    """

    target: Tensors
    # The other inputs by role, under the target's names wherever the target has the tensor.
    operands: dict[str, Tensors]
    tied: list[str]  # Second names of the embedding, which the output leaves out.


def match(
    target: Tensors, config: dict[str, Any], operands: dict[str, Tensors], operand_configs: dict[str, dict[str, Any]]
) -> Matched:
    """Gives the tensors of the models in `operands` the names that they have in `target`, usually the checkpoint.

    A tied tensor, such as an embedding that is also the head, is kept under one name only.
    """
    target = _unwrapped(target, operands)
    # Checked by itself, because the operands may have the same wrong names and so would not differ.
    is_misspelled = any(map(is_in_a_misplaced_tower, target))
    if is_misspelled or any(_spelled_differently(target, operand) for operand in operands.values()):
        from regraft.graft.conversion import in_one_spelling

        target, operands = in_one_spelling(target, operands, config)
    tied = is_tied(config)
    second_names: set[str] = set()
    if tied:
        once = _with_one_embedding(target, operands)
        second_names |= target.keys() - once.keys()
        target = once
    aligned = {}
    for role, operand in operands.items():
        operand_tied = is_tied(operand_configs[role]) if operand_configs[role] else tied
        aligned[role] = _with_ties_resolved(operand, operand_tied, target, tied)
        second_names |= operand.keys() - aligned[role].keys()
    matched = Matched(target, aligned, sorted(second_names))
    if any(_has_a_duplicate(*pair) for operand in aligned.values() for pair in ((target, operand), (operand, target))):
        from regraft.graft.conversion import tied_names

        return _with_declared_ties(matched, tied_names(config))
    return matched


def _unwrapped(target: Tensors, operands: dict[str, Tensors]) -> Tensors:
    """Returns `target` without the prefix that a wrapper, such as a Lightning module, puts before every name.

    `conversion` can do this too, but it has to import transformers.
    """
    theirs = next(iter(operands.values()), {})
    for depth in (1, 2) if theirs.keys().isdisjoint(target) else ():
        inner = {name.split(".", depth)[-1]: tensor for name, tensor in target.items()}
        if len({tuple(name.split(".")[:depth]) for name in target}) == 1 and theirs.keys() <= inner.keys():
            return inner
    return target


def _has_a_duplicate(tensors: Tensors, other: Tensors) -> bool:
    """True if one of `tensors` that the model `other` lacks seems to have the same values as another of `tensors`.

    That suggests that the two are tied weights, which their names do not show.
    """
    strays = [name for name in tensors if name not in other and not is_computed_buffer(name)]
    floats = {name: tensor for name, tensor in tensors.items() if tensor.dtype.floating} if strays else {}
    return len(strays) <= _MOST_TIES and any(
        name != stray and look_alike(floats[stray], floats[name]) for stray in floats.keys() & strays for name in floats
    )


def _with_declared_ties(matched: Matched, ties: dict[str, str]) -> Matched:
    """Returns `matched` with each pair of tied tensors stored once, and under the same name in every model.

    `ties` is what the model's class in transformers declares: for each tied name, the name that is saved.
    """
    target, operands = dict(matched.target), {role: dict(operand) for role, operand in matched.operands.items()}
    second_names = set(matched.tied)
    for second, first in ties.items():
        if second in target and first in target and are_equal(target[second], target[first]):
            del target[second]
        for operand in operands.values():
            for name, other_name in ((first, second), (second, first)):
                if name in target and other_name in operand:
                    operand.setdefault(name, operand[other_name])
            if second not in target and first in target:
                operand.pop(second, None)
                second_names.add(second)
    return Matched(target, operands, sorted(second_names))


def _spelled_differently(target: Tensors, operand: Tensors) -> bool:
    """True if each of two models has a tensor name that the other lacks. Only then can renaming tensors help."""
    return all(
        any(not is_computed_buffer(name) for name in first.keys() - second.keys())
        for first, second in ((target, operand), (operand, target))
    )


def _vocabulary_names(tensors: Tensors) -> list[str]:
    """Returns the names of the embedding and head matrices. If they are tied, transformers saves the first name."""
    names = [name for name, tensor in tensors.items() if is_vocabulary(name) and len(tensor.shape) == 2]
    return sorted(names, key=lambda name: (is_head(name), not name.endswith("shared.weight"), len(name)))


def _with_one_embedding(target: Tensors, operands: dict[str, Tensors]) -> Tensors:
    """Returns a model's tensors with its tied embedding and head kept only once, under the embedding's name."""
    once = dict(target)
    names = _vocabulary_names(target)
    for index, name in enumerate(names):
        if any(are_equal(target[name], target[earlier]) for earlier in names[:index]):
            del once[name]
    # safetensors' save_model keeps the first of the tied names in the alphabet, which is often the head's.
    embeddings = [name for operand in operands.values() for name in _vocabulary_names(operand) if not is_head(name)]
    if len(names) == 1 and is_head(names[0]) and embeddings:
        once[embeddings[0]] = once.pop(names[0])
    return once


def _with_ties_resolved(operand: Tensors, operand_tied: bool, target: Tensors, target_tied: bool) -> Tensors:
    """Returns the tensors of the model `operand`, with its tied embedding and head named as in the model `target`.

    The tied matrix appears under each name that `target` has for it, and under no other name.
    """
    resolved = dict(operand)
    ours, theirs = _vocabulary_names(target), _vocabulary_names(operand)
    for name in ours:
        if name in operand or not theirs or operand[theirs[0]].shape[1] != target[name].shape[1]:
            continue
        if is_head(name) or is_head(theirs[0]):
            shares = operand_tied and (is_head(name) or name == ours[0])
        else:
            shares = theirs[0] in target and are_equal(target[name], target[theirs[0]])
        if shares:
            resolved[name] = operand[theirs[0]]
    placed = [resolved[name] for name in ours if name in resolved]
    for name in theirs:
        may_be_tied = name not in target and (target_tied or not is_head(name))
        if may_be_tied and any(look_alike(operand[name], tensor) for tensor in placed):
            del resolved[name]
    return resolved

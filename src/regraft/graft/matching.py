"""Lines up the tensors of several saves of one architecture: by name, through transformers' renames, and by ties."""

from dataclasses import dataclass
from typing import Any

from regraft.graft.model_config import is_tied
from regraft.graft.names import is_computed_buffer, is_head, is_vocabulary
from regraft.weights.samples import are_equal, look_alike
from regraft.weights.tensors import Tensor

Tensors = dict[str, Tensor]
_MOST_TIES = 16


@dataclass(frozen=True)
class Matched:
    target: Tensors
    donors: dict[str, Tensors]  # By role, under the target's names wherever the target has the tensor.
    tied: list[str]  # Second names of the embedding, which the output leaves out.


def match(
    target: Tensors, config: dict[str, Any], donors: dict[str, Tensors], donor_configs: dict[str, dict[str, Any]]
) -> Matched:
    if any(_spelled_differently(target, donor) for donor in donors.values()):
        from regraft.graft.conversion import in_one_spelling

        target, donors = in_one_spelling(target, donors, config)
    tied = is_tied(config)
    second_names: set[str] = set()
    if tied:
        once = _with_one_embedding(target, donors)
        second_names |= target.keys() - once.keys()
        target = once
    aligned = {}
    for role, donor in donors.items():
        donor_tied = is_tied(donor_configs[role]) if donor_configs[role] else tied
        aligned[role] = _with_ties_resolved(donor, donor_tied, target, tied)
        second_names |= donor.keys() - aligned[role].keys()
    matched = Matched(target, aligned, sorted(second_names))
    if any(_has_a_twin(*pair) for donor in aligned.values() for pair in ((target, donor), (donor, target))):
        from regraft.graft.conversion import tied_names

        return _with_declared_ties(matched, tied_names(config))
    return matched


def _has_a_twin(tensors: Tensors, other: Tensors) -> bool:
    """Whether one that `other` lacks has the values of another: a tie under a name that says nothing of it."""
    strays = [name for name in tensors if name not in other and not is_computed_buffer(name)]
    floats = {name: tensor for name, tensor in tensors.items() if tensor.dtype.floating} if strays else {}
    return len(strays) <= _MOST_TIES and any(
        name != stray and look_alike(floats[stray], floats[name]) for stray in floats.keys() & strays for name in floats
    )


def _with_declared_ties(matched: Matched, ties: dict[str, str]) -> Matched:
    target, donors = dict(matched.target), {role: dict(donor) for role, donor in matched.donors.items()}
    second_names = set(matched.tied)
    for second, first in ties.items():
        if second in target and first in target and are_equal(target[second], target[first]):
            del target[second]
        for donor in donors.values():
            for name, twin in ((first, second), (second, first)):
                if name in target and twin in donor:
                    donor.setdefault(name, donor[twin])
            if second not in target and first in target:
                donor.pop(second, None)
                second_names.add(second)
    return Matched(target, donors, sorted(second_names))


def _spelled_differently(target: Tensors, donor: Tensors) -> bool:
    """Renaming can help only if each side has a tensor that the other lacks."""
    return all(
        any(not is_computed_buffer(name) for name in first.keys() - second.keys())
        for first, second in ((target, donor), (donor, target))
    )


def _vocabulary_names(tensors: Tensors) -> list[str]:
    """Vocabulary matrices, with the name that transformers saves a tied group under first."""
    names = [name for name, tensor in tensors.items() if is_vocabulary(name) and len(tensor.shape) == 2]
    return sorted(names, key=lambda name: (is_head(name), not name.endswith("shared.weight"), len(name)))


def _with_one_embedding(target: Tensors, donors: dict[str, Tensors]) -> Tensors:
    once = dict(target)
    names = _vocabulary_names(target)
    for index, name in enumerate(names):
        if any(are_equal(target[name], target[earlier]) for earlier in names[:index]):
            del once[name]
    # safetensors' save_model keeps the first of the tied names in the alphabet, which is often the head's.
    embeddings = [name for donor in donors.values() for name in _vocabulary_names(donor) if not is_head(name)]
    if len(names) == 1 and is_head(names[0]) and embeddings:
        once[embeddings[0]] = once.pop(names[0])
    return once


def _with_ties_resolved(donor: Tensors, donor_tied: bool, target: Tensors, target_tied: bool) -> Tensors:
    resolved = dict(donor)
    ours, theirs = _vocabulary_names(target), _vocabulary_names(donor)
    for name in ours:
        if name in donor or not theirs or donor[theirs[0]].shape[1] != target[name].shape[1]:
            continue
        if is_head(name) or is_head(theirs[0]):
            shares = donor_tied and (is_head(name) or name == ours[0])
        else:
            shares = theirs[0] in target and are_equal(target[name], target[theirs[0]])
        if shares:
            resolved[name] = donor[theirs[0]]
    placed = [resolved[name] for name in ours if name in resolved]
    for name in theirs:
        may_be_tied = name not in target and (target_tied or not is_head(name))
        if may_be_tied and any(look_alike(donor[name], tensor) for tensor in placed):
            del resolved[name]
    return resolved

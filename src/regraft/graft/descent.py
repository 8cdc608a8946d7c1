"""Checks that every matrix of a checkpoint descends from the base's, by comparing the signs of their values.

Shapes cannot show this, because a reordered or unrelated matrix has the right shape too.
"""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from statistics import median
from typing import NamedTuple

from regraft.checkpoints.weights.signs import SignCollector, Signs, read_signs, stride_for
from regraft.checkpoints.weights.tensors import Tensor, Tensors
from regraft.core.errors import InputError
from regraft.core.formatting import counted, few
from regraft.graft import lineage
from regraft.graft.ancestry import TO_GRAFT_ANYWAY
from regraft.graft.manifest import Report
from regraft.graft.matching import Matched
from regraft.graft.options import GraftOptions, kind_of
from regraft.graft.sources import Source, open_tensors

# `regraft extract` stores this file in a residual, which otherwise keeps no trace of most of the base's matrices.
BASE_SIGNS = "base_signs.json"

_FEWEST_VALUES = 128
# A matrix with less than this share of either sign is skipped: one that starts at zero has no signs to compare.
_ONE_SIGNED = 0.1
# A share of differing signs. It equals a cosine of 0.77. Unrelated matrices differ in half of their signs.
_FOREIGN = 0.22
_ALL_FAR = 0.3
_BY_CHANCE = 0.35  # A share of differing signs. Reordered rows stay below a half, because some rows keep their place.
_BEYOND_TRAINING = 3  # A multiple of the distance that training moved a typical matrix.
_MOST_MEASURED = 32
_MOST_READ = 1000  # The most matrices read from a base that is not streamed. Each takes 512 reads.


class Streaming(NamedTuple):
    """A sampling of the input tensors' signs that runs while a graft's or a residual's weights are written.

    `finish` is called after the weights are written. It checks the signs, adding warnings to the report or raising, and
    returns any further files to write beside the weights.
    """

    collector: SignCollector
    finish: Callable[[], dict[str, bytes]]


def storing_signs(base: Tensors, instruct: Tensors) -> Streaming:
    """Returns the `Streaming` that samples the base model's signs into base_signs.json while a residual is made."""
    watched = {
        name: (stride_for(tensor.count), (base[name],)) for name, tensor in instruct.items() if _is_matrix(tensor)
    }
    collector = SignCollector(watched)

    def finish() -> dict[str, bytes]:
        signs = {name: [f"{bits:x}" for bits in found] for (name, _), found in sorted(collector.collected().items())}
        return {BASE_SIGNS: json.dumps({"format_version": 1, "signs": signs}).encode()}

    return Streaming(collector, finish)


def checking_descent(
    sources: Mapping[str, Source],
    matched: Matched,
    opened: Mapping[str, Tensors],
    options: GraftOptions,
    report: Report,
) -> Streaming:
    """Returns the `Streaming` that compares the signs of each checkpoint's values with the base model's during a graft.

    Its `finish` raises InputError, or warns, if some of a checkpoint's matrices are unrelated to the base model's.
    """
    roles = [role for role in sources if kind_of(role) == "checkpoint"]
    trained = [matched.operands.get(role, matched.target) for role in roles]
    base, tuned = (
        matched.operands.get("base", {}),
        matched.operands["residual" if "residual" in sources else "instruct"],
    )
    watched = {
        name: (stride_for(tuned[name].count), tuple(tensors[name] for tensors in (*trained, base) if name in tensors))
        for name, tensor in matched.target.items()
        if name in tuned and _is_matrix(tensor) and all(name in tensors for tensors in trained)
    }
    collector = SignCollector(watched)

    def finish() -> dict[str, bytes]:
        found = collector.collected()
        original = {name: found[name, len(roles)] for name in watched if (name, len(roles)) in found}
        if "residual" in sources and not original:
            original = _signs_beside_residual(sources, opened["residual"], {name: tuned[name] for name in watched})
        for slot, role in enumerate(roles):
            compared = {name: _differing(found.get((name, slot), Signs()), signs) for name, signs in original.items()}
            shares = {name: share for name, share in compared.items() if share is not None}
            if not (foreign := sorted(_outliers(shares))):
                continue
            problem = _problem(sources[role].location, foreign)
            if not options.allow_unrelated and _is_beyond_training(trained[slot], shares, foreign):
                raise InputError(f"{problem} {TO_GRAFT_ANYWAY}")
            report.doubtful_lineage, report.unrelated = True, sorted({*report.unrelated, *foreign})
            report.warnings.append(problem)
        return {}

    return Streaming(collector, finish)


def _signs_beside_residual(sources: Mapping[str, Source], stored: Tensors, wanted: Tensors) -> dict[str, Signs]:
    """Returns the base model's sampled signs by tensor: from the residual's base_signs.json, else from `--base`."""
    # The signs are looked up by tensor, because matching may have changed the names.
    names = {tensor: name for name, tensor in wanted.items()}
    shared = {own: names[tensor] for own, tensor in stored.items() if tensor in names}
    with suppress(TypeError, ValueError):
        if signs := sources["residual"].json(BASE_SIGNS).get("signs"):
            return {shared[own]: Signs(*(int(digits, 16) for digits in signs[own])) for own in shared if own in signs}
    with suppress(InputError):
        base = open_tensors(sources["base"], "base") if "base" in sources else {}
        both = [own for own in shared if own in base and base[own].shape[1:] == stored[own].shape[1:]]
        return {shared[own]: read_signs(base[own], stride_for(stored[own].count)) for own in both[:_MOST_READ]}
    return {}


def _is_matrix(tensor: Tensor) -> bool:
    return len(tensor.shape) >= 2 and tensor.dtype.floating and tensor.count >= _FEWEST_VALUES


def _differing(ours: Signs, theirs: Signs) -> float | None:
    """Returns the share of sampled signs in which two matrices differ, or None if the sample cannot tell."""
    count = (seen := ours.seen & theirs.seen).bit_count()
    if count < _FEWEST_VALUES or not _ONE_SIGNED < (theirs.negative & seen).bit_count() / count < 1 - _ONE_SIGNED:
        return None
    return ((ours.negative ^ theirs.negative) & seen).bit_count() / count


def _outliers(shares: Mapping[str, float]) -> list[str]:
    """Returns the names of the matrices that differ from the base model's in far more signs than the others do.

    `shares` has the share of differing signs for each matrix. Long training moves all matrices, so the limit is about
    half-way between the typical share and the half that unrelated matrices give.
    """
    usual = median(shares.values()) if shares else 1
    limit = _FOREIGN + usual / 2
    if usual > _ALL_FAR and any(share < _FOREIGN / 2 for share in shares.values()):  # Most matrices are unrelated.
        usual, limit = 0, _ALL_FAR
    return [name for name, share in shares.items() if share > limit] if usual <= _ALL_FAR else []


def _is_beyond_training(tensors: Tensors, shares: Mapping[str, float], foreign: list[str]) -> bool:
    """True if training cannot explain why some of the `foreign` matrices differ from the base model's in so many signs.

    Training moves all matrices about equally far. So a long run can flip the signs of a matrix with small values, but
    not of a matrix with large values.
    """
    rest = sorted(shares.keys() - set(foreign))
    sampled = rest[:: max(len(rest) // _MOST_MEASURED, 1)]
    # The share of the signs that differ is the angle between the two matrices, in half turns.
    moved = median(_size(tensors[name]) * math.sin(math.pi * shares[name]) for name in sampled)
    return any(shares[name] > _BY_CHANCE and _size(tensors[name]) > _BEYOND_TRAINING * moved for name in foreign)


def _size(tensor: Tensor) -> float:
    """Returns the median magnitude of a sample of a tensor's values."""
    return median(map(abs, lineage.probe_values(tensor)))


def _problem(checkpoint: str, names: list[str]) -> str:
    is_rope = all(name.endswith(("q_proj.weight", "k_proj.weight")) for name in names)
    cause = "Are their rows in Meta's order?" if is_rope else "Were they reordered, or started afresh?"
    return (
        f"{checkpoint}: in {counted(len(names), 'tensor')}, unlike the rest, the values are unrelated to the base's, "
        f"so the residual does not fit them: {few(names, 8)}. {cause} Convert the checkpoint again, or leave them "
        "without a residual with --keep-checkpoint (graft.rules in a config)."
    )

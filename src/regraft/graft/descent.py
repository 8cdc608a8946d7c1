"""Is each matrix of a checkpoint descended from the base's? A reordered or foreign one has the right shape too."""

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

BASE_SIGNS = "base_signs.json"  # In a residual of ours, which has no other trace of most of the base's matrices.

_FEWEST_VALUES = 128
_ONE_SIGNED = 0.1  # A matrix that starts at zero has nothing to compare with.
_FOREIGN = 0.22  # Of the signs. That is a cosine of 0.77, and unrelated matrices differ in a half.
_ALL_FAR = 0.3
_BY_CHANCE = 0.35  # Of the signs. Reordered rows stay below a half, since some of them keep their place.
_BEYOND_TRAINING = 3  # Times the distance that training moved the usual matrix.
_MOST_MEASURED = 32
_MOST_READ = 1000  # Of a base that is not streamed, since each takes 512 reads.


class Streaming(NamedTuple):
    """What is looked at while the weights are written. `finish` adds to the report or raises, and returns files."""

    collector: SignCollector
    finish: Callable[[], dict[str, bytes]]


def storing_signs(base: Tensors, instruct: Tensors) -> Streaming:
    watched = {name: (stride_for(each.count), (base[name],)) for name, each in instruct.items() if _is_matrix(each)}
    collector = SignCollector(watched)

    def finish() -> dict[str, bytes]:
        signs = {name: [f"{bits:x}" for bits in each] for (name, _), each in sorted(collector.collected().items())}
        return {BASE_SIGNS: json.dumps({"format_version": 1, "signs": signs}).encode()}

    return Streaming(collector, finish)


def checking_descent(
    sources: Mapping[str, Source],
    matched: Matched,
    opened: Mapping[str, Tensors],
    options: GraftOptions,
    report: Report,
) -> Streaming:
    roles = [role for role in sources if kind_of(role) == "checkpoint"]
    trained = [matched.operands.get(role, matched.target) for role in roles]
    base, tuned = (
        matched.operands.get("base", {}),
        matched.operands["residual" if "residual" in sources else "instruct"],
    )
    watched = {
        name: (stride_for(tuned[name].count), tuple(each[name] for each in (*trained, base) if name in each))
        for name, tensor in matched.target.items()
        if name in tuned and _is_matrix(tensor) and all(name in each for each in trained)
    }
    collector = SignCollector(watched)

    def finish() -> dict[str, bytes]:
        found = collector.collected()
        original = {name: found[name, len(roles)] for name in watched if (name, len(roles)) in found}
        if "residual" in sources and not original:
            original = _signs_beside_residual(sources, opened["residual"], {name: tuned[name] for name in watched})
        for slot, role in enumerate(roles):
            compared = {name: _differing(found.get((name, slot), Signs()), each) for name, each in original.items()}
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
    """From the residual if it is ours, and else from the base if its weights are at hand."""
    # By tensor, since matching may have changed the names.
    names = {tensor: name for name, tensor in wanted.items()}
    shared = {own: names[tensor] for own, tensor in stored.items() if tensor in names}
    with suppress(TypeError, ValueError):
        if signs := sources["residual"].json(BASE_SIGNS).get("signs"):
            return {shared[own]: Signs(*(int(each, 16) for each in signs[own])) for own in shared if own in signs}
    with suppress(InputError):
        base = open_tensors(sources["base"], "base") if "base" in sources else {}
        both = [own for own in shared if own in base and base[own].shape[1:] == stored[own].shape[1:]]
        return {shared[own]: read_signs(base[own], stride_for(stored[own].count)) for own in both[:_MOST_READ]}
    return {}


def _is_matrix(tensor: Tensor) -> bool:
    return len(tensor.shape) >= 2 and tensor.dtype.floating and tensor.count >= _FEWEST_VALUES


def _differing(ours: Signs, theirs: Signs) -> float | None:
    count = (seen := ours.seen & theirs.seen).bit_count()
    if count < _FEWEST_VALUES or not _ONE_SIGNED < (theirs.negative & seen).bit_count() / count < 1 - _ONE_SIGNED:
        return None
    return ((ours.negative ^ theirs.negative) & seen).bit_count() / count


def _outliers(shares: Mapping[str, float]) -> list[str]:
    """Long training moves all of them, so the limit is about half-way from the usual share to that of chance."""
    usual = median(shares.values()) if shares else 1
    limit = _FOREIGN + usual / 2
    if usual > _ALL_FAR and any(share < _FOREIGN / 2 for share in shares.values()):  # Most are foreign, but not all.
        usual, limit = 0, _ALL_FAR
    return [name for name, share in shares.items() if share > limit] if usual <= _ALL_FAR else []


def _is_beyond_training(tensors: Tensors, shares: Mapping[str, float], foreign: list[str]) -> bool:
    """Whether any of the `foreign` matrices is too large for training to have turned its signs.

    Training moves all matrices about equally far, so a long run does turn the signs of one with small values.
    """
    rest = sorted(shares.keys() - set(foreign))
    sampled = rest[:: max(len(rest) // _MOST_MEASURED, 1)]
    # The share of the signs that differ is the angle between the two matrices, in half turns.
    moved = median(_size(tensors[name]) * math.sin(math.pi * shares[name]) for name in sampled)
    return any(shares[name] > _BY_CHANCE and _size(tensors[name]) > _BEYOND_TRAINING * moved for name in foreign)


def _size(tensor: Tensor) -> float:
    """The median magnitude of a sample of its values."""
    return median(map(abs, lineage.probe_values(tensor)))


def _problem(checkpoint: str, names: list[str]) -> str:
    is_rope = all(name.endswith(("q_proj.weight", "k_proj.weight")) for name in names)
    cause = "Are their rows in Meta's order?" if is_rope else "Were they reordered, or started afresh?"
    return (
        f"{checkpoint}: in {counted(len(names), 'tensor')}, unlike the rest, the values are unrelated to the base's, "
        f"so the residual does not fit them: {few(names, 8)}. {cause} Convert the checkpoint again, or leave them "
        "without a residual with --keep-checkpoint (graft.rules in a config)."
    )

"""Tells from a small sample of values whether a graft's inputs come from one base model, which shapes cannot show."""

import math
from collections.abc import Iterable, Mapping, Sequence
from operator import add, mul, sub
from typing import NamedTuple

from regraft.checkpoints.weights.samples import sample, values
from regraft.checkpoints.weights.tensors import Tensor
from regraft.graft.names import needs_residual

# `regraft extract` stores this file in a residual, so that the residual can be checked as a pair of models can.
BASE_SAMPLE = "base_sample.json"

_TENSORS = 32
_WINDOW = 64
_FEWEST_VALUES = 128  # In a smaller sample, chance could trip any of the limits.
_WHOLE_MODEL_RATIO = 0.6  # A residual's norm is about a tenth of the model's.
_RELATED_COSINE = 0.25  # Unrelated weights score 0, and a long run of training leaves well above a half.
_RESIDUAL_PRESENT = 0.5
_FEWEST_FOR_CERTAINTY = 8  # A number of matrices.
_ROUNDING = 2**-8  # A residual below this share of the weights may be nothing but the weights' rounding to bf16.
# Divided by the root of the count, this is four standard errors of a median, in median absolute deviations.
_MARGIN = 7.5
_DRIFT_SHARE = 0.1


class Probe(NamedTuple):
    """The values at the same few places of one weight matrix, in the checkpoint, the residual and the base."""

    checkpoint: Sequence[float]
    residual: Sequence[float]
    base: Sequence[float] | None


class Held(NamedTuple):
    """The share of the instruction residual that a model's weights already contain, before any graft."""

    share: float
    is_certain: bool  # False if chance could have given that share, as it can after long training.


def probed_names(tensors: Mapping[str, Tensor]) -> list[str]:
    """Returns the names of the weight matrices to sample, spread evenly over the model."""
    names = sorted(name for name, tensor in tensors.items() if needs_residual(name, tensor))
    return names if len(names) <= _TENSORS else [names[index * len(names) // _TENSORS] for index in range(_TENSORS)]


def probe_values(tensor: Tensor) -> list[float]:
    return sample(tensor, tensor.count, _WINDOW)


def probe_pair(checkpoint: Tensor, base: Tensor, instruct: Tensor) -> Probe:
    base_values = probe_values(base)
    return Probe(probe_values(checkpoint), _minus(probe_values(instruct), base_values), base_values)


def mismatch(probes: Sequence[Probe], checkpoint: str, origin: str, *, stored: bool) -> str | None:
    """Returns a message if the sampled values show that grafting would give a useless model, and else None.

    That is so if the checkpoint or the instruct model is unrelated to the base, or if the stored residual is really a
    whole model. `origin` is the location of the stored residual, or else of the base, for the message.
    """
    if _are_too_few(probes):
        return None
    if stored and (size := _why_too_large(probes)):
        return f"{origin}: {size} If so, give it as --instruct, with its base as --base."
    if _median(_cosine(probe.checkpoint, probe.base) for probe in probes if probe.base) < _RELATED_COSINE:
        base_name = f"the base model of {origin}" if stored else origin
        return f"{checkpoint}: its values are unrelated to those of {base_name}. Was it trained from another model?"
    if _leaves_the_base(probes):
        return f"{origin}: the instruct model's values are unrelated to the base's. Was it tuned from another base?"
    return None


def further_mismatch(probes: Sequence[Probe], origin: str, *, stored: bool) -> str | None:
    """Returns a message if sampled values show that an extra (`plus`) residual would only add noise, and else None.

    A stored residual is checked only for its size, because it is allowed to come from another base model than the
    graft's.
    """
    if _are_too_few(probes):
        return None
    if stored:
        return (size := _why_too_large(probes)) and f"{origin}: {size} If so, give it as --plus-model."
    unrelated = f"{origin}: its values are unrelated to the base's. Was it tuned from another base?"
    return unrelated if _leaves_the_base(probes) else None


def held_residual(probes: Sequence[Probe]) -> Held | None:
    """Returns the share of the residual that the sampled checkpoint already contains, or None if it is half or less."""
    shares, clear = [], []
    for checkpoint, residual, base in probes:
        if not base:
            continue
        # Weight decay shrinks any two models alike, so the part of the residual that points along the base is left out.
        along = _ratio(_dot(residual, base), _dot(base, base))
        across = [value - along * weight for value, weight in zip(residual, base, strict=True)]
        shares.append(_ratio(_dot(_minus(checkpoint, base), across), _dot(across, across)))
        if math.hypot(*across) > _ROUNDING * math.hypot(*base):
            clear.append(shares[-1])
    if not (share := _median(shares)) > _RESIDUAL_PRESENT:
        return None
    if len(clear) < _FEWEST_FOR_CERTAINTY:
        return Held(share, is_certain=False)
    middle = _median(clear)
    margin = _MARGIN * _median(abs(value - middle) for value in clear) / math.sqrt(len(clear))
    return Held(share, is_certain=middle - margin > _RESIDUAL_PRESENT)


def doubt(probes: Sequence[Probe], origin: str) -> str | None:
    """Returns a warning if the residual is zero wherever it was sampled, and else None.

    `origin` is the location of the stored residual, or else of the base model, for the warning.
    """
    if probes and not any(any(probe.residual) for probe in probes):
        return f"{origin}: the residual is zero wherever it was sampled. Are the base and the instruct model the same?"
    return None


def row_drift(row: int, checkpoint: Tensor, base: Tensor, instruct: Tensor) -> float | None:
    """Returns how far training moved one token's row of the embedding or the head, or None if it moved little.

    The distance from the base model's row is given as a share of the norm of the instruct model's row. Up to 10% counts
    as little.
    """
    width = checkpoint.count // checkpoint.shape[0]
    trained, original, tuned = (values(tensor, row * width, width) for tensor in (checkpoint, base, instruct))
    drift = _ratio(math.dist(trained, original), math.hypot(*tuned))
    return drift if drift > _DRIFT_SHARE else None


def _are_too_few(probes: Sequence[Probe]) -> bool:
    return sum(len(probe.checkpoint) for probe in probes) < _FEWEST_VALUES


def _why_too_large(probes: Sequence[Probe]) -> str | None:
    ratio = _median(_ratio(math.hypot(*probe.residual), math.hypot(*probe.checkpoint)) for probe in probes)
    size = f"its values are {ratio:.0%} the size of the checkpoint's, where a residual's are about 10%."
    return f"{size} Is it a whole model?" if ratio > _WHOLE_MODEL_RATIO else None


def _leaves_the_base(probes: Sequence[Probe]) -> bool:
    """True if the sampled values of the base model plus the residual are unrelated to the base model's own values."""
    cosines = (_cosine(list(map(add, probe.base, probe.residual)), probe.base) for probe in probes if probe.base)
    return _median(cosines) < _RELATED_COSINE


def _minus(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return list(map(sub, first, second))


def _dot(first: Sequence[float], second: Sequence[float]) -> float:
    return float(sum(map(mul, first, second)))


def _cosine(first: Sequence[float], second: Sequence[float]) -> float:
    return _ratio(_dot(first, second), math.hypot(*first) * math.hypot(*second))


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan


def _median(numbers: Iterable[float]) -> float:
    """Returns the median of the finite numbers, or NaN if there are none.

    A comparison with NaN is false, so none of this module's checks then fails. That is safe, because writing the graft
    reports any NaN weight by its name.
    """
    finite = sorted(filter(math.isfinite, numbers))
    return finite[len(finite) // 2] if finite else math.nan

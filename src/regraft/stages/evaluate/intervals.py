"""Computes a score with its 95% confidence interval."""

import math
import random
from collections.abc import Sequence

from regraft.run.scores import Measure

Z = 1.96
_RESAMPLES = 1000


def share(outcomes: Sequence[bool]) -> Measure:
    """Returns the share of true outcomes, with Wilson's interval, which stays valid near 0 and 1."""
    count, value = len(outcomes), sum(outcomes) / len(outcomes)
    centre, scale = value + Z**2 / (2 * count), 1 + Z**2 / count
    spread = Z * math.sqrt(value * (1 - value) / count + Z**2 / (4 * count**2))
    return Measure(value=value, low=max((centre - spread) / scale, 0), high=min((centre + spread) / scale, 1))


def mean_loss(sequences: Sequence[tuple[float, int]], seed: int) -> Measure:
    """Returns the mean loss of a token, given each sequence's summed loss and token count.

    The interval comes from resampling whole sequences, because the tokens of one sequence are not independent.
    """

    def mean(chosen: Sequence[tuple[float, int]]) -> float:
        return sum(loss for loss, _ in chosen) / sum(count for _, count in chosen)

    chance = random.Random(seed)
    means = sorted(mean(chance.choices(sequences, k=len(sequences))) for _ in range(_RESAMPLES))
    return Measure(value=mean(sequences), low=means[_RESAMPLES // 40], high=means[-_RESAMPLES // 40 - 1])

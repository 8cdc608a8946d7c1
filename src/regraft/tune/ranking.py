"""Which candidate wins, for `tune` and for `scale: auto`. All of it is pure."""

import math
from collections.abc import Iterable, Mapping, Sequence

from regraft.graft.settings import SearchSettings
from regraft.rundir.scores import higher_is_better
from regraft.rundir.tuning import Metrics

Values = Mapping[str, float]
Point = dict[str, float]  # A `scale`, and each metric's value at it.


def values_of(metrics: Metrics) -> dict[str, float]:
    return {name: measure.value for name, measure in metrics.items()}


def shares_kept(values: Values, reference: Values, keeping: Iterable[str]) -> dict[str, float]:
    """Of a loss, as much is kept as the reference's is of ours."""

    def share(name: str) -> float:
        if higher_is_better(name):
            return values.get(name, 0) / reference[name]
        return reference[name] / values[name] if values[name] else math.inf

    return {name: share(name) for name in keeping if reference.get(name, 0) > 0}


def rank(kept: float, keep: float, metric: str, values: Values) -> tuple[float, float]:
    """Higher is better: the best `metric` of those that keep enough, or if none does, the one that comes closest."""
    return min(kept, keep), values[metric] if higher_is_better(metric) else -values[metric]


def gain(metric: str, values: Values, reference: Values) -> float:
    """By how much it is better than the reference."""
    return (values[metric] - reference.get(metric, values[metric])) * (1 if higher_is_better(metric) else -1)


def winning_scale(curve: Sequence[Point], search: SearchSettings) -> float:
    """What is to be kept is measured against the highest value at any scale. A tie goes to the scale nearest 1."""
    highest = {name: max(each.get(name, 0) for each in curve) for name in search.keeping}

    def ranked(point: Point) -> tuple[float, ...]:
        kept = min((point[name] / best for name, best in highest.items() if best > 0), default=1.0)
        return *rank(kept, search.keep, search.metric, point), -abs(point["scale"] - 1)

    return max(curve, key=ranked)["scale"]

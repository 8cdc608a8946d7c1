"""Whether a graft passes the gate, and which scale wins. Both are pure."""

from collections.abc import Mapping, Sequence

from regraft.evaluate.settings import Gate
from regraft.graft.settings import SearchSettings
from regraft.rundir.scores import Measure, higher_is_better

Point = dict[str, float]  # A `scale`, and each metric's value at it.
_ONLY_IF_BROKEN = Gate(min_of_instruct={"instructions": 0.5, "stops": 0.25}, max_of_instruct={"general_loss": 1.5})


def gate_failures(gate: Gate | None, metrics: Mapping[str, Measure], instruct: Mapping[str, Measure]) -> list[str]:
    """A threshold of the user's that cannot be checked is a failure. One of the default gate's is left out."""
    failures = []
    for kind, limits in (gate or _ONLY_IF_BROKEN).model_dump().items():
        is_relative, is_minimum = kind.endswith("instruct"), kind.startswith("min")
        for name, number in limits.items():
            if name not in metrics or (is_relative and name not in instruct):
                failures += [f"{name} was not measured"] * (gate is not None)
                continue
            value, limit = metrics[name].value, number * (instruct[name].value if is_relative else 1)
            if value < limit if is_minimum else value > limit:
                origin = f" ({number:g} times the instruct model's)" * is_relative
                failures.append(f"{name} is {value:.3f}, {'below' if is_minimum else 'above'} {limit:.3f}{origin}")
    return failures


def winning_scale(curve: Sequence[Point], search: SearchSettings) -> float:
    """The best `metric` among the scales that keep enough. If none does, the one that comes closest."""

    def kept(point: Point) -> float:
        highest = {name: max(each.get(name, 0) for each in curve) for name in search.keeping}
        return min((point[name] / best for name, best in highest.items() if best > 0), default=1.0)

    sign = 1 if higher_is_better(search.metric) else -1
    ranks = [(min(kept(each), search.keep), sign * each[search.metric], -abs(each["scale"] - 1)) for each in curve]
    return curve[ranks.index(max(ranks))]["scale"]

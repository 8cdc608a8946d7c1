"""Whether a graft passes the gate. It is pure."""

from collections.abc import Mapping

from regraft.run.ranking import CHAT_FLOORS
from regraft.run.scores import Measure
from regraft.stages.evaluate.settings import Gate

_ONLY_IF_BROKEN = Gate(min_of_instruct=CHAT_FLOORS, max_of_instruct={"general_loss": 1.5})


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


def trial_failures(gate: Gate | None, metrics: Mapping[str, Measure], instruct: Mapping[str, Measure]) -> list[str]:
    """Returns a trial's failures of the gate, except in the harness's tasks, which only the winner is sure to get."""
    return [failure for failure in gate_failures(gate, metrics, instruct) if "/" not in failure]

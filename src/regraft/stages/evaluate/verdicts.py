"""Decides whether a model's scores pass the quality gate."""

from collections.abc import Collection, Mapping

from regraft.run.ranking import CHAT_FLOORS
from regraft.run.scores import Measure
from regraft.stages.evaluate.settings import Gate

_DEFAULT_GATE = Gate(min_of_instruct=CHAT_FLOORS, max_of_instruct={"general_loss": 1.5})
ENOUGH_RIGHT = 0.5  # A model that gets a smaller share of the questions right cannot be relied on.


def from_memory_metric(measured: Collection[str]) -> str | None:
    """Returns the metric that shows how many questions a model answers from memory, or None if none is measured."""
    return next((name for name in ("knowledge", "questions") if name in measured), None)


def gate_failures(gate: Gate | None, metrics: Mapping[str, Measure], instruct: Mapping[str, Measure]) -> list[str]:
    """Returns a sentence for each limit of the quality gate that a model's scores miss.

    A limit on a metric that was not measured is a failure in the user's own gate, and is ignored in the default gate.
    """
    failures = []
    for kind, limits in (gate or _DEFAULT_GATE).model_dump().items():
        is_relative, is_minimum = kind.endswith("instruct"), kind.startswith("min")
        for name, number in limits.items():
            if name not in metrics or (is_relative and name not in instruct):
                if gate is not None:
                    failures.append(f"{name} was not measured")
                continue
            value, limit = metrics[name].value, number * (instruct[name].value if is_relative else 1)
            if value < limit if is_minimum else value > limit:
                origin = f" ({number:g} times the instruct model's)" if is_relative else ""
                failures.append(f"{name} is {value:.3f}, {'below' if is_minimum else 'above'} {limit:.3f}{origin}")
    return failures + (_answers_worse(metrics, instruct) if gate is None else [])


def _answers_worse(metrics: Mapping[str, Measure], instruct: Mapping[str, Measure]) -> list[str]:
    """Returns a failure if a model is of no use for questions, from memory or with passages.

    That is so if it gets fewer than half right from memory, and is behind the instruct model by more than its interval.
    """
    from_memory = from_memory_metric(metrics)
    if from_memory is None or metrics[from_memory].value >= ENOUGH_RIGHT:
        return []
    name = "open_book" if "open_book" in metrics else from_memory
    if name not in instruct or metrics[name].high >= instruct[name].value:
        return []
    failure = f"{name} is {metrics[name].value:.3f}, clearly below the instruct model's {instruct[name].value:.3f}"
    return [failure + (f", and {from_memory} is only {metrics[from_memory].value:.3f}" if name != from_memory else "")]


def limited_to(gate: Gate | None, metrics: Collection[str]) -> Gate | None:
    """Returns the quality gate without its limits on any other metrics."""
    kinds = gate.model_dump().items() if gate else ()
    return gate and Gate(**{kind: {name: limits[name] for name in limits if name in metrics} for kind, limits in kinds})


def trial_failures(gate: Gate | None, metrics: Mapping[str, Measure], instruct: Mapping[str, Measure]) -> list[str]:
    """Returns the limits of the quality gate that one trial of a search misses.

    Limits on lm-evaluation-harness's tasks are ignored, because a trial usually skips those tasks.
    """
    return [failure for failure in gate_failures(gate, metrics, instruct) if "/" not in failure]

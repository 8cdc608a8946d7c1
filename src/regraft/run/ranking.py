"""Decides which model is best. Every command and stage that says "best" asks this module, which reads nothing."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from pydantic import BaseModel, ConfigDict

LEARNED = ("questions", "knowledge", "domain_loss")  # The first of these that is measured shows what was learned.
CHAT_FLOORS = {"instructions": 0.5, "stops": 0.25}  # Below these shares of the instruct model's, it no longer chats.
NONE_IS_GOOD = "no model has learned, still chats and passes the gate"
_USUAL_KEEP_GAIN = 0.5
_NOISE = 0.001  # Scores are shown to three decimals, and no model is refused for a smaller difference.

Values = Mapping[str, float]  # By metric.
Name = TypeVar("Name")

_declared_directions: dict[str, bool] = {}  # By metric: whether higher is better.


class Criteria(BaseModel):
    """What models are ranked by. The defaults are those for the grafts of a run that has no tuned model."""

    model_config = ConfigDict(frozen=True)

    metric: str | None = None  # None: the first of LEARNED that is measured.
    keeping: tuple[str, ...] = tuple(CHAT_FLOORS)
    keep: float = 0.75  # A model that keeps this share of each of `keeping` goes before one that does not.
    keep_gain: float = _USUAL_KEEP_GAIN  # The share of the largest gain in `metric` that the best must have.
    must_gain: bool = False  # The best must beat the instruct model in `metric`, even if no contender does.

    def metric_among(self, measured: Collection[str]) -> str | None:
        return self.metric or next((name for name in LEARNED if name in measured), None)


@dataclass(frozen=True)
class Contender:
    values: Values
    gate_failures: Collection[str] = ()
    # A graft with less of the residual has a lower domain loss although it has learned no more. Its gain in that loss
    # is therefore not demanded of the others.
    has_less_residual: bool = False
    wins_near_ties: bool = False  # Another must beat it by a difference that the scores show.


@dataclass(frozen=True)
class Place(Generic[Name]):
    name: Name
    kept: float  # The least share of the instruct model's value, among the metrics that are to be kept.
    has_learned: bool
    objections: list[str]  # Why it cannot be called best. Empty if it can.
    merit: tuple[float, ...]  # Higher is better, and equal is a tie.


def rank(contenders: Mapping[Name, Contender], instruct: Values, criteria: Criteria) -> list[Place[Name]]:
    """Returns the contenders with the best first. The later one wins a tie.

    A contender can be called best only if it passes the gate, still chats, and has `keep_gain` of the largest gain
    over the instruct model. Among such, those that keep enough go by the metric, and the others by how much they keep.
    If no contender chats, or none has gained, that demand is left to the gate. Where `instruct` lacks a metric that is
    to be kept, the contenders' best value stands for it.
    """
    if not contenders:
        return []
    everyone = list(contenders.values())
    metric = criteria.metric_among(everyone[-1].values)
    reference = {"questions": 0.0, "knowledge": 0.0, **_best_values(everyone, criteria.keeping), **instruct}
    chat_flaws = {name: why_no_chat(contender.values, reference, criteria) for name, contender in contenders.items()}
    any_chats = not all(chat_flaws.values())
    to_match = _best_values(
        (contender for contender in everyone if metric != "domain_loss" or not contender.has_less_residual), [metric]
    )
    places = []
    for name, contender in contenders.items():
        gain_flaws = _why_forgetful(contender.values, reference, to_match, metric, criteria)
        objections = [*contender.gate_failures] or [*gain_flaws, *(chat_flaws[name] if any_chats else ())]
        kept = min(shares_kept(contender.values, reference, criteria.keeping).values(), default=1.0)
        score = _signed(metric, contender.values[metric]) if metric and metric in contender.values else -math.inf
        score += _NOISE if contender.wins_near_ties else 0
        merit = not objections, not gain_flaws, -len(contender.gate_failures), min(kept, criteria.keep), score
        places.append(Place(name, kept, not gain_flaws, objections, merit))
    return sorted(places, key=lambda place: place.merit)[::-1]


def keep_gain_for(metric: str | None) -> float:
    """Returns the default `keep_gain`: the share of the largest gain in `metric` that the best model must reach.

    It is 0 for a metric that does not measure what was learned.
    """
    return _USUAL_KEEP_GAIN if metric is None or metric in LEARNED else 0


def declare_direction(name: str, *, higher_is_better: bool) -> None:
    """Records which way is better for a metric, so that it need not be guessed from the metric's name."""
    _declared_directions[name] = higher_is_better


def higher_is_better(metric: str) -> bool:
    """True if a higher value of the metric is better.

    If the metric has not declared that, as lm-evaluation-harness's tasks do not, it is guessed from the name.
    """
    if metric in _declared_directions:
        return _declared_directions[metric]
    return not metric.endswith(("loss", "perplexity", "bits_per_byte", "made_up", "declined"))


def shows_no_gain(metric: str, values: Values, instruct: Values) -> bool:
    """True if a model's `values` are no better in `metric` than the instruct model's.

    It is False if the instruct model already has a perfect score, since no gain could show. A loss must be worse by
    more than noise.
    """
    if higher_is_better(metric):
        return values[metric] <= instruct[metric] < 1
    return _gain(metric, values, instruct) < -_NOISE


def shares_kept(values: Values, reference: Values, keeping: Iterable[str]) -> dict[str, float]:
    """Returns, for each metric in `keeping`, a model's value as a share of the reference model's.

    A loss that has doubled counts as a share of one half.
    """

    def share(name: str) -> float:
        if higher_is_better(name):
            return values.get(name, 0) / reference[name]
        return reference[name] / loss if (loss := values.get(name, math.inf)) else math.inf

    return {name: share(name) for name in keeping if reference.get(name, 0) > 0}


def why_no_chat(values: Values, instruct: Values, criteria: Criteria) -> list[str]:
    """Returns a reason for each chat metric in which a model falls too far below the instruct model.

    The list is empty if the model still chats. The limits are CHAT_FLOORS, or `criteria.keep` if that is lower.
    """
    return [
        f"it keeps only {share:.0%} of the instruct model's {name}"
        for name, share in shares_kept(values, instruct, criteria.keeping).items()
        if share < min(criteria.keep, CHAT_FLOORS.get(name, 0))
    ]


def _why_forgetful(values: Values, instruct: Values, best: Values, metric: str | None, criteria: Criteria) -> list[str]:
    if metric is None:
        return []
    if metric not in values:
        return [f"{metric} was not measured"]
    ours, keep_gain = _gain(metric, values, instruct), criteria.keep_gain
    if criteria.must_gain and metric in instruct and ours <= 0:
        return [f"{metric} is {values[metric]:.3f}, no better than the instruct model's {instruct[metric]:.3f}"]
    needed = keep_gain * _gain(metric, best, instruct) if metric in best else 0
    if needed < _NOISE or ours >= needed - _NOISE:
        return []
    return [
        f"{metric} is {values[metric]:.3f}, which is under {keep_gain:.0%} of the way from the instruct model's "
        f"{instruct[metric]:.3f} to the {best[metric]:.3f} that the run reached"
    ]


def _best_values(contenders: Iterable[Contender], metrics: Collection[str | None]) -> dict[str, float]:
    best: dict[str, float] = {}
    for contender in contenders:
        for name, value in contender.values.items():
            if name in metrics and (name not in best or _signed(name, value) > _signed(name, best[name])):
                best[name] = value
    return best


def _gain(metric: str, values: Values, reference: Values) -> float:
    """Returns by how much a model's value of `metric` is better than the reference model's."""
    return _signed(metric, values[metric] - reference.get(metric, values[metric]))


def _signed(metric: str, value: float) -> float:
    return value if higher_is_better(metric) else -value

"""Says whether the best blend of the tuning search beats the plain graft, on tests that the search did not use."""

from collections.abc import Mapping

from regraft.run.ranking import Contender, Criteria, higher_is_better, rank, shares_kept
from regraft.run.scores import values_of
from regraft.run.tuning import PLAIN, WINNER, Metrics


def verdict(reported: Mapping[str, Metrics], criteria: Criteria, *, is_plain: bool) -> str:
    if is_plain:
        return "the winner is not better than the plain graft: it is the plain graft, which no other trial beat"
    winner, plain, instruct = reported[WINNER], reported[PLAIN], reported["instruct"]
    contenders = {name: Contender(values_of(reported[name])) for name in (WINNER, PLAIN)}
    ahead, behind = rank(contenders, values_of(instruct), criteria)
    shares = kept_by(reported[behind.name], instruct, criteria)
    is_decided_by_chat = behind.has_learned and behind.kept < min(ahead.kept, criteria.keep)
    decider = min(shares, key=shares.__getitem__) if is_decided_by_chat else criteria.metric_among(winner)
    assert decider
    figures = f"its score for {decider} is {winner[decider]}, against {plain[decider].value:.3f}"
    if ahead.name == PLAIN:
        return f"the winner is not better than the plain graft on the reporting half: {figures}"
    if winner[decider].low <= plain[decider].value <= winner[decider].high:
        return f"the winner's lead over the plain graft on the reporting half may be chance: {figures}"
    return f"the winner is better than the plain graft on the reporting half: {figures}"


def kept_by(metrics: Metrics, instruct: Metrics, criteria: Criteria) -> dict[str, float]:
    """Returns each metric that must be kept as a share of the instruct model's value."""
    return shares_kept(values_of(metrics), values_of(instruct), criteria.keeping)


def at_best(metrics: Metrics) -> Metrics:
    """Returns the scores, each at the better end of its interval."""
    return {
        name: measure.model_copy(update={"value": measure.high if higher_is_better(name) else measure.low})
        for name, measure in metrics.items()
    }


def shortfall(metrics: Metrics, instruct: Metrics, criteria: Criteria) -> str:
    """Describes the metrics of which too little is kept. Returns an empty text if enough of each is kept."""
    shares = kept_by(metrics, instruct, criteria).items()
    short = [f"{share:.0%} of the instruct model's score for {name}" for name, share in shares if share < criteria.keep]
    return " and ".join(short)

"""Whether the winner is better than the plain graft, on the half that chose nothing. It is pure."""

from collections.abc import Mapping

from regraft.rundir.tuning import PLAIN, WINNER, Metrics
from regraft.tune.ranking import rank, shares_kept, values_of
from regraft.tune.settings import TuneSettings


def verdict(reported: Mapping[str, Metrics], settings: TuneSettings, metric: str, *, is_plain: bool) -> str:
    if is_plain:
        return "the winner is not better than the plain graft: it is the plain graft, which no other trial beat"
    winner, plain = reported[WINNER], reported[PLAIN]
    ours, theirs = (kept_by(each, reported["instruct"], settings) for each in (winner, plain))
    ranks = [
        rank(min(shares.values(), default=1.0), settings.keep, metric, values_of(metrics))
        for shares, metrics in ((ours, winner), (theirs, plain))
    ]
    behind = ours if ranks[0] < ranks[1] else theirs
    decider = metric if ranks[0][0] == ranks[1][0] else min(behind, key=behind.__getitem__)
    figures = f"its {decider} is {winner[decider]}, against {plain[decider].value:.3f}"
    if ranks[0] <= ranks[1]:
        return f"the winner is not better than the plain graft on the reporting half: {figures}"
    if winner[decider].low <= plain[decider].value <= winner[decider].high:
        return f"on the reporting half, the winner is not better than the plain graft beyond its interval: {figures}"
    return f"the winner is better than the plain graft on the reporting half: {figures}"


def kept_by(metrics: Metrics, instruct: Metrics, settings: TuneSettings) -> dict[str, float]:
    return shares_kept(values_of(metrics), values_of(instruct), settings.keeping)


def shortfall(metrics: Metrics, instruct: Metrics, settings: TuneSettings) -> str:
    """Empty if it keeps enough."""
    shares = kept_by(metrics, instruct, settings).items()
    short = [f"{share:.0%} of the instruct model's {name}" for name, share in shares if share < settings.keep]
    return " and ".join(short)

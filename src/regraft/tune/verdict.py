"""Which trial wins, and whether it is better than the plain graft, on the half that chose nothing. It is pure."""

from collections.abc import Mapping, Sequence

from regraft.rundir.tuning import PLAIN, WINNER, Metrics, Trial
from regraft.tune.ranking import gain, rank, shares_kept, values_of
from regraft.tune.settings import TuneSettings


def best_trial(
    trials: Sequence[Trial], settings: TuneSettings, metric: str, instruct: Metrics, domain_scale: float
) -> Trial:
    """A tie goes to the nearest `domain_scale`, the plain graft's, and then to the first: few questions often tie."""

    def gained(trial: Trial) -> float:
        return gain(metric, values_of(trial.metrics), values_of(instruct))

    needed = settings.keep_gain * max((gained(each) for each in trials if not each.gate_failures), default=0)

    def ranked(trial: Trial) -> tuple[float, ...]:
        has_learned = needed <= 0 or gained(trial) >= needed
        place = rank(trial.kept, settings.keep, metric, values_of(trial.metrics))
        return -len(trial.gate_failures), has_learned, *place, -abs(trial.mix.domain_scale - domain_scale)

    return max(trials, key=ranked)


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

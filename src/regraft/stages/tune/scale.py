"""`graft.scale: auto`: the search of `tune`, over a fixed list of scales and for one checkpoint."""

from collections.abc import Mapping
from pathlib import Path

from regraft.graft.options import GraftOptions
from regraft.graft.settings import SearchSettings
from regraft.graft.sources import Source
from regraft.run.ranking import Contender, Criteria, Values, rank
from regraft.run.scores import values_of
from regraft.run.tuning import Mix
from regraft.stages.evaluate.evaluator import Evaluator
from regraft.stages.tune.search import Search
from regraft.stages.tune.trials import Trials


def search_scale(
    evaluator: Evaluator, settings: SearchSettings, source: Source, options: GraftOptions
) -> tuple[float, list[dict[str, float]]]:
    """Finds the best residual scale for one checkpoint. Returns it, and each scale that was tried with its scores."""
    metric, instruct = evaluator.suite.searched_metric(Criteria(metric=settings.metric)), evaluator.instruct_scores()
    named = (metric, *settings.keeping)
    scorer = Trials(evaluator, harness=any("/" in name for name in named), named=named)
    name = Path(source.location).name
    # A model with no chat template can still be searched by its loss, so only `metric` must be measurable.
    criteria = Criteria(metric=metric, keeping=tuple(key for key in settings.keeping if key in instruct.metrics))
    mixes = [Mix((name,), options.domain_scale, scale) for scale in sorted(set(settings.scales))]
    search = Search(scorer, {name: source}, options, criteria, instruct.metrics)
    trials = search.run(mixes[0], lambda _, tried: next((mix for mix in mixes if mix not in tried), None))
    curve = {
        trial.mix.scale: Contender(values_of(trial.metrics), trial.gate_failures, trial.mix.scale < 1)
        for trial in trials
    }
    points = [{"scale": scale, **contender.values} for scale, contender in curve.items()]
    return winning_scale(curve, values_of(instruct.metrics), settings), points


def winning_scale(curve: Mapping[float, Contender], instruct: Values, search: SearchSettings) -> float:
    """Returns the best of the residual scales that were tried.

    Each metric in `search.keeping` is compared with its best value at any scale, and not with the instruct model's.

    A tie goes to the scale nearest 1.
    """
    criteria = Criteria(metric=search.metric, keeping=tuple(search.keeping), keep=search.keep)
    if search.metric:  # The user has then given the whole rule.
        criteria = criteria.model_copy(update={"keep_gain": 0})
    nearest_last = dict(sorted(curve.items(), key=lambda point: (-abs(point[0] - 1), -point[0])))
    for_the_gain = {name: value for name, value in instruct.items() if name not in search.keeping}
    return rank(nearest_last, for_the_gain, criteria)[0].name

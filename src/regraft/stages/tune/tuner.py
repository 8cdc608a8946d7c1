"""Runs the tuning search, and writes the best blend to ROOT/tuned.

It chooses on one half of each test, and reports scores on the other half. It runs in a child process.
"""

import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from regraft.checkpoints.weights.blocks import Progress
from regraft.checkpoints.weights.compute import choose_kernel
from regraft.core.errors import InputError, explaining_os_errors
from regraft.core.formatting import few
from regraft.graft.settings import GraftSettings
from regraft.graft.undo.cleaned import locate_checkpoint
from regraft.run.classify import State
from regraft.run.locks import lock_in
from regraft.run.marks import Marks
from regraft.run.model import CheckpointModel, scores_by_name
from regraft.run.ranking import Place
from regraft.run.resuming import prove_finite
from regraft.run.scan import scan, scan_one
from regraft.run.scores import TUNED, content_key, ranking_of
from regraft.run.spec import GraftSpec
from regraft.run.tuned import with_weights
from regraft.run.tuning import PLAIN, WINNER, Metrics, Mix, Trial, Tuning, rank_trials, write_tuning
from regraft.stages.evaluate.evaluator import Evaluator
from regraft.stages.evaluate.settings import Gate
from regraft.stages.tune.search import Search
from regraft.stages.tune.settings import TuneSettings
from regraft.stages.tune.space import Space, groups_of
from regraft.stages.tune.trials import Trials
from regraft.stages.tune.verdict import at_best, shortfall, verdict
from regraft.stages.tune.winner import check_destination, write_winner

log = logging.getLogger(__name__)


def tune(
    evaluator: Evaluator, settings: TuneSettings, graft: GraftSettings, key: str, progress: Progress | None
) -> Tuning:
    root, inputs = evaluator.root, evaluator.residual_source
    with explaining_os_errors(root), lock_in(root, TUNED, root / TUNED), ExitStack() as locks:
        check_destination(root)
        spec = GraftSpec(inputs.records(), graft.options())
        models = scan(root, spec)
        best_scored = next((place.name for place in ranking_of(scores_by_name(models))), None)
        held = list(_hold(root, models, spec, settings.checkpoints, best_scored, locks))
        if not (sound := [model.name for model in held if _is_finite(model)]):
            raise InputError(f"{root}: has no checkpoint with sound weights to tune. `regraft status` says why.")
        newest = sound[: settings.checkpoints]
        groups = groups_of(newest, best_scored if best_scored in sound else None)
        if inputs.base:
            inputs.base.with_weights()  # Beside a stored residual, a hub model has so far supplied only its config.
        else:
            log.warning(
                "with no base model, the domain scale stays 1, so every blend keeps all that training changed. "
                "To let the search try other domain scales, name the base model with --base"
            )
        log.info("tuning over %s", few(sound, 10))
        sources = {
            model.name: locate_checkpoint(model.graft, inputs, model.graft) for model in held if model.name in sound
        }
        criteria = settings.criteria(evaluator.suite)
        selection = Trials(evaluator, "selection", named=(criteria.metric, *criteria.keeping))
        options = replace(spec.options, search=None)
        search = Search(selection, sources, options, criteria, selection.of_instruct().metrics, drops_early=True)
        plain = Mix((newest[0],), options.domain_scale, options.scale)
        # These two are scored on the other half now, because each is then loaded only once.
        reporting = replace(selection, half="reporting")
        references = {"instruct": reporting.of_instruct(), PLAIN: reporting.of_blend(*search.recipe(plain))}
        space = Space(plain, groups, has_base=inputs.base is not None)
        trials = search.run(plain, partial(_next_mix, search, space, settings, progress))
        places = rank_trials(trials, search.instruct, criteria)
        winner = next(trial for trial in trials if trial.mix == places[0].name)
        log.info("the winner is %s. It is now scored on the half of the tests that the search did not use", winner.mix)
        references[WINNER] = reporting.of_blend(*search.recipe(winner.mix))
        reported = {name: references[name].metrics for name in (WINNER, PLAIN, "instruct")}
        plan = selection.plan(*search.recipe(winner.mix))
        manifest = write_winner(root, plan, choose_kernel(graft.device), {model.weights_key for model in models})
        tuning = Tuning(
            settings=key,
            model=content_key(manifest),
            considered={model.name: str(model.weights_key) for model in held},
            criteria=search.criteria,
            is_lenient=evaluator.suite.settings.gate == Gate(),
            instruct=search.instruct,
            trials=trials,
            winner=trials.index(winner),
            reported=reported,
            verdict=verdict(reported, search.criteria, is_plain=winner.mix == plain),
            warnings=list(_warnings(search, winner, places, reported)),
        )
        write_tuning(root, tuning)
    return tuning


def _hold(
    root: Path, models: Sequence[CheckpointModel], spec: GraftSpec, count: int, also: str | None, locks: ExitStack
) -> Iterator[CheckpointModel]:
    """Yields the newest `count` checkpoints, and the one named `also`, each under its lock.

    The search reads them again and again, so no clean-up may change them meanwhile.
    """
    for model in with_weights(models):
        if count > 0 or model.name == also:
            locks.enter_context(lock_in(root, model.name, model.checkpoint.path, wait=True))
            if (model := scan_one(model.checkpoint.reload(), Marks(root, model.name), spec)).weights_key:
                count -= 1
                yield model


def _is_finite(model: CheckpointModel) -> bool:
    """True if the weights hold no NaN or infinity. Grafting has already checked those that were grafted."""
    checkpoint = model.checkpoint
    if model.state is not State.PENDING or prove_finite(checkpoint, Marks(checkpoint.root, model.name)):
        return True
    log.warning("%s is left out of the search: it holds NaN or infinity", model.name)
    return False


def _next_mix(
    search: Search,
    space: Space,
    settings: TuneSettings,
    progress: Progress | None,
    trials: Sequence[Trial],
    tried: Collection[Mix],
) -> Mix | None:
    """Returns the next blend to try, or None if the search has used up its trials, its time or its blends."""
    if len(trials) >= (most := _most_trials(settings, trials)):
        return None
    if progress:
        progress(len(trials), most)
    places = rank_trials(trials, search.instruct, search.criteria)
    between = space.between({place.name: place.has_learned for place in places}) if places[0].objections else None
    return between if between and between not in tried else space.next_mix(tried, places[0].name)


def _most_trials(settings: TuneSettings, trials: Sequence[Trial]) -> int:
    """Returns how many trials `tune.trials` and `tune.minutes` allow.

    Stored trials count with the time that they took, so a search that is killed and restarted gets the same number.
    """
    mean_seconds = sum(trial.seconds for trial in trials) / len(trials)
    in_time = 60 * settings.minutes / mean_seconds if settings.minutes else math.inf
    return int(min(settings.most_trials, in_time))


def _warnings(
    search: Search, winner: Trial, places: Sequence[Place[Mix]], reported: Mapping[str, Metrics]
) -> Iterator[str]:
    criteria = search.criteria
    yield from (reason.rstrip(".") for reason in search.left_out.values())
    if short := shortfall(winner.metrics, search.instruct, criteria):
        yield (
            f"the tuned model has only {short}, and tune.keep asks for {criteria.keep:.0%}. "
            "No usable blend came closer. To forget less, train again with more data.replay"
        )
        if (other := max(places, key=lambda place: place.kept)).objections and other.name != winner.mix:
            yield f"the blend of {other.name} comes closer, but cannot win: {'; '.join(other.objections)}"
    elif shortfall(at_best(reported[WINNER]), reported["instruct"], criteria):
        short = shortfall(reported[WINNER], reported["instruct"], criteria)
        yield f"on the tests that the search did not use, the tuned model has only {short}"

"""`regraft tune`: searches on one half of each test, reports on the other, and writes the winner. Runs in a child."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from regraft.checkpoints.weights.blocks import Progress
from regraft.checkpoints.weights.compute import choose_kernel
from regraft.core.errors import DamagedOutputError, InputError, explaining_os_errors
from regraft.core.formatting import few
from regraft.graft.options import GraftOptions
from regraft.graft.settings import GraftSettings
from regraft.graft.sources import Source
from regraft.graft.undo.cleaned import locate_checkpoint
from regraft.run.classify import State
from regraft.run.markers import Markers, lock_in
from regraft.run.ranking import Criteria
from regraft.run.resuming import prove_finite
from regraft.run.scan import CheckpointStatus, scan, scan_one, scores_by_name
from regraft.run.scores import TUNED, content_key, ranking_of
from regraft.run.spec import GraftSpec
from regraft.run.tuned import with_weights
from regraft.run.tuning import PLAIN, WINNER, Metrics, Mix, Trial, Tuning, rank_trials, write_tuning
from regraft.stages.evaluate.evaluator import Evaluator
from regraft.stages.evaluate.settings import Gate
from regraft.stages.evaluate.verdicts import trial_failures
from regraft.stages.tune.search import Space, groups_of
from regraft.stages.tune.settings import TuneSettings
from regraft.stages.tune.trials import Trials, in_short
from regraft.stages.tune.verdict import kept_by, shortfall, verdict
from regraft.stages.tune.winner import check_destination, write_winner

log = logging.getLogger(__name__)


def tune(
    evaluator: Evaluator, settings: TuneSettings, graft: GraftSettings, key: str, progress: Progress | None
) -> Tuning:
    root, inputs = evaluator.root, evaluator.residual_source
    with explaining_os_errors(root), lock_in(root, TUNED, root / TUNED), ExitStack() as locks:
        check_destination(root)
        spec = GraftSpec(inputs.records(), graft.options())
        statuses = scan(root, spec)
        best_scored = next((place.name for place in ranking_of(scores_by_name(statuses))), None)
        held = list(_hold(root, statuses, spec, settings.checkpoints, best_scored, locks))
        if not (sound := [each.name for each in held if _is_finite(each)]):
            raise InputError(f"{root}: has no checkpoint with sound weights to tune. `regraft status` says why.")
        newest = sound[: settings.checkpoints]
        groups = groups_of(newest, best_scored if best_scored in sound else None)
        if inputs.base:
            inputs.base.with_weights()  # Beside a stored residual, a hub model has so far supplied only its config.
        else:
            log.warning("with no base model, the domain scale stays 1. Add --base B to search over it too")
        log.info("tuning over %s", few(sound, 10))
        sources = {each.name: locate_checkpoint(each.graft, inputs, each.graft) for each in held if each.name in sound}
        search = _Search(evaluator, settings, replace(spec.options, search=None), sources)
        plain = Mix((newest[0],), search.options.domain_scale, search.options.scale)
        trials = search.run(Space(plain, groups, has_base=inputs.base is not None), progress)
        winner = search.best(trials)
        log.info("the winner is %s. It is now scored on the other half", winner.mix)
        reported = search.report({WINNER: winner.mix, PLAIN: plain})
        plan = Trials(evaluator).plan(*search.recipe(winner.mix))
        manifest = write_winner(root, plan, choose_kernel(graft.device), {each.weights_key for each in statuses})
        tuning = Tuning(
            settings=key,
            model=content_key(manifest),
            considered={each.name: str(each.weights_key) for each in held},
            criteria=search.criteria,
            is_lenient=evaluator.suite.settings.gate == Gate(),
            instruct=search.instruct,
            trials=trials,
            winner=trials.index(winner),
            reported=reported,
            verdict=verdict(reported, search.criteria, is_plain=winner.mix == plain),
            warnings=list(search.warnings(trials, reported)),
        )
        write_tuning(root, tuning)
    return tuning


def _hold(
    root: Path, statuses: Sequence[CheckpointStatus], spec: GraftSpec, count: int, also: str | None, locks: ExitStack
) -> Iterator[CheckpointStatus]:
    """The newest `count`, under their locks: no clean-up changes them while the search reads them again and again."""
    for status in with_weights(statuses):
        if count > 0 or status.name == also:
            locks.enter_context(lock_in(root, status.name, status.checkpoint.path, wait=True))
            if (status := scan_one(status.checkpoint.reload(), Markers(root, status.name), spec)).weights_key:
                count -= 1
                yield status


def _is_finite(status: CheckpointStatus) -> bool:
    """A graft has shown that of its source."""
    checkpoint = status.checkpoint
    if status.state is not State.PENDING or prove_finite(checkpoint, Markers(checkpoint.root, status.name)):
        return True
    log.warning("%s is left out of the search: it holds NaN or infinity", status.name)
    return False


@dataclass
class _Search:
    evaluator: Evaluator
    settings: TuneSettings
    options: GraftOptions
    sources: Mapping[str, Source]
    left_out: dict[Mix, str] = field(default_factory=dict)

    @property
    def criteria(self) -> Criteria:
        return self.settings.criteria(self.evaluator.suite)

    @property
    def instruct(self) -> Metrics:
        return Trials(self.evaluator, "selection").of_instruct().metrics

    def recipe(self, mix: Mix) -> tuple[list[Source], GraftOptions]:
        options = replace(self.options, domain_scale=mix.domain_scale, scale=mix.scale)
        return [self.sources[name] for name in mix.checkpoints], options

    def run(self, space: Space, progress: Progress | None) -> list[Trial]:
        """A blend that cannot be built or scored is left out, unless it is the plain graft."""
        trials: list[Trial] = []
        mix: Mix | None = space.plain
        while mix:
            try:
                trials.append(trial := self._trial(mix))
            except (InputError, DamagedOutputError) as error:
                if not trials:
                    raise
                self.left_out[mix] = f"{mix} is left out of the search: {error}"
                log.warning("%s", self.left_out[mix])
            else:
                log.info(
                    "trial %d: %s: %s; it keeps %.0f%%", len(trials), mix, in_short(trial.metrics), 100 * trial.kept
                )
            if len(trials) >= (most := self._most_trials(trials)):
                break
            if progress:
                progress(len(trials), most)
            mix = self._next_mix(space, trials)
        return trials

    def best(self, trials: Sequence[Trial]) -> Trial:
        first = rank_trials(trials, self.instruct, self.criteria)[0]
        return next(trial for trial in trials if trial.mix == first.name)

    def report(self, mixes: Mapping[str, Mix]) -> dict[str, Metrics]:
        trials = Trials(self.evaluator, "reporting")
        reported = {name: trials.of_blend(*self.recipe(mix)).metrics for name, mix in mixes.items()}
        return reported | {"instruct": trials.of_instruct().metrics}

    def warnings(self, trials: Sequence[Trial], reported: Mapping[str, Metrics]) -> Iterator[str]:
        winner, places = self.best(trials), rank_trials(trials, self.instruct, self.criteria)
        yield from (each.rstrip(".") for each in self.left_out.values())
        if short := shortfall(winner.metrics, self.instruct, self.criteria):
            yield f"no blend that has learned keeps {self.settings.keep:.0%}. The closest, the winner, keeps {short}"
            if (other := max(places, key=lambda place: place.kept)).objections and other.name != winner.mix:
                yield f"{other.name} keeps more, but cannot win: {'; '.join(other.objections)}"
        elif short := shortfall(reported[WINNER], reported["instruct"], self.criteria):
            yield f"on the reporting half, the winner keeps only {short}"

    def _next_mix(self, space: Space, trials: Sequence[Trial]) -> Mix | None:
        places = rank_trials(trials, self.instruct, self.criteria)
        tried = {*self.left_out, *(trial.mix for trial in trials)}
        between = space.between({place.name: place.has_learned for place in places}) if places[0].objections else None
        return between if between and between not in tried else space.next_mix(tried, places[0].name)

    def _trial(self, mix: Mix) -> Trial:
        measured, instruct = Trials(self.evaluator, "selection").of_blend(*self.recipe(mix)), self.instruct
        suite, criteria = self.evaluator.suite, self.criteria
        needed = (suite.searched_metric(criteria), *criteria.keeping)
        if missing := [name for name in needed if name not in measured.metrics]:
            raise InputError(
                f"{self.evaluator.root}: {few(missing)} could not be measured, as the graft has no chat template. "
                "Add --instruct I."
            )
        failures = trial_failures(suite.settings.gate, measured.metrics, instruct)
        kept = min(kept_by(measured.metrics, instruct, criteria).values(), default=1.0)
        return Trial(**dict(measured), mix=mix, kept=kept, gate_failures=failures)

    def _most_trials(self, trials: Sequence[Trial]) -> int:
        """Stored trials count with the time that they took, so a kill neither adds to the budget nor uses it up."""
        each = sum(trial.seconds for trial in trials) / len(trials)
        in_time = 60 * self.settings.minutes / each if self.settings.minutes else math.inf
        return int(min(self.settings.most_trials, in_time))

"""The search loop of `regraft tune` and of `graft.scale: auto`.

It scores blends in turn, and chooses each from the scores of those before it.
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from regraft.core.errors import DamagedOutputError, InputError
from regraft.core.formatting import few
from regraft.graft.options import GraftOptions
from regraft.graft.sources import Source
from regraft.run.ranking import Criteria
from regraft.run.tuning import Measured, Metrics, Mix, Trial, rank_trials
from regraft.stages.evaluate.verdicts import limited_to, trial_failures
from regraft.stages.tune.trials import Trials, in_short
from regraft.stages.tune.verdict import kept_by

# Given the trials so far and every blend that has been tried, it returns the next blend, or None to end the search.
Propose = Callable[[Sequence[Trial], Collection[Mix]], Mix | None]

log = logging.getLogger(__name__)


@dataclass
class Search:
    scorer: Trials
    sources: Mapping[str, Source]  # The checkpoints that may be blended, by name.
    options: GraftOptions
    criteria: Criteria
    instruct: Metrics  # The instruct model's scores on the same tests.
    drops_early: bool = False  # If true, a blend is not asked to chat once its other scores show that it cannot win.
    left_out: dict[Mix, str] = field(default_factory=dict)  # Why each blend could not be scored.

    def recipe(self, mix: Mix) -> tuple[list[Source], GraftOptions]:
        """Returns the checkpoints and the options that a blend is grafted from."""
        options = replace(self.options, domain_scale=mix.domain_scale, scale=mix.scale)
        return [self.sources[name] for name in mix.checkpoints], options

    def run(self, first: Mix, propose: Propose) -> list[Trial]:
        """Scores the blend `first`, and then each that `propose` suggests, and returns those trials.

        A blend that cannot be built or scored is left out, unless it is the first, whose error is raised.
        """
        trials: list[Trial] = []
        mix: Mix | None = first
        while mix:
            try:
                trials.append(trial := self._trial(mix, trials))
            except (InputError, DamagedOutputError) as error:
                if not trials:
                    raise
                self.left_out[mix] = f"{mix} is left out of the search: {error}"
                log.warning("%s", self.left_out[mix])
            else:
                outcome = "it cannot win" if trial.is_dropped else f"it keeps {trial.kept:.0%}"
                log.info("trial %d: %s: %s; %s", len(trials), mix, in_short(trial.metrics), outcome)
            mix = propose(trials, {*self.left_out, *(trial.mix for trial in trials)})
        return trials

    def _trial(self, mix: Mix, earlier: Sequence[Trial]) -> Trial:
        evaluator, seconds = self.scorer.evaluator, 0.0
        if self.drops_early and earlier and not rank_trials(earlier, self.instruct, self.criteria)[0].objections:
            first_part = [*evaluator.suite.texts, evaluator.suite.searched_metric(self.criteria)]
            start = self.scorer.of_blend(*self.recipe(mix), only=first_part)
            if dropped := self._dropped(mix, start, earlier):
                return dropped
            seconds = start.seconds
        measured = self.scorer.of_blend(*self.recipe(mix))
        needed = (evaluator.suite.searched_metric(self.criteria), *self.criteria.keeping)
        if missing := [name for name in needed if name not in measured.metrics]:
            raise InputError(
                f"{evaluator.root}: the search needs {few(missing)}, which could not be measured. If the graft has no "
                "chat template, add --instruct I. Otherwise correct the metric's name in the config."
            )
        failures = trial_failures(evaluator.suite.settings.gate, measured.metrics, self.instruct)
        kept = min(kept_by(measured.metrics, self.instruct, self.criteria).values(), default=1.0)
        seconds += measured.seconds
        return Trial(metrics=measured.metrics, seconds=seconds, mix=mix, kept=kept, gate_failures=failures)

    def _dropped(self, mix: Mix, start: Measured, earlier: Sequence[Trial]) -> Trial | None:
        """Returns a blend's unfinished trial if it would lose even with the instruct model's other scores."""
        gate = limited_to(self.scorer.evaluator.suite.settings.gate, start.metrics)
        failures = trial_failures(gate, start.metrics, self.instruct)
        trial = Trial(**dict(start), mix=mix, kept=0, gate_failures=failures, is_dropped=True)
        hoped = trial.model_copy(update={"metrics": self.instruct | start.metrics})
        best = rank_trials([*earlier, hoped], self.instruct, self.criteria)[0]
        return None if best.name == mix or best.objections else trial

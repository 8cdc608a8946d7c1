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
from regraft.run.tuning import Metrics, Mix, Trial
from regraft.stages.evaluate.verdicts import trial_failures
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
                trials.append(trial := self._trial(mix))
            except (InputError, DamagedOutputError) as error:
                if not trials:
                    raise
                self.left_out[mix] = f"{mix} is left out of the search: {error}"
                log.warning("%s", self.left_out[mix])
            else:
                scores = in_short(trial.metrics)
                log.info("trial %d: %s: %s; it keeps %.0f%%", len(trials), mix, scores, 100 * trial.kept)
            mix = propose(trials, {*self.left_out, *(trial.mix for trial in trials)})
        return trials

    def _trial(self, mix: Mix) -> Trial:
        measured, evaluator = self.scorer.of_blend(*self.recipe(mix)), self.scorer.evaluator
        needed = (evaluator.suite.searched_metric(self.criteria), *self.criteria.keeping)
        if missing := [name for name in needed if name not in measured.metrics]:
            raise InputError(
                f"{evaluator.root}: the search needs {few(missing)}, which could not be measured. If the graft has no "
                "chat template, add --instruct I. Otherwise correct the metric's name in the config."
            )
        failures = trial_failures(evaluator.suite.settings.gate, measured.metrics, self.instruct)
        kept = min(kept_by(measured.metrics, self.instruct, self.criteria).values(), default=1.0)
        return Trial(**dict(measured), mix=mix, kept=kept, gate_failures=failures)

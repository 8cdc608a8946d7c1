"""The `tune` section of a config."""

import math

from pydantic import Field

from regraft.core.errors import UsageError
from regraft.core.settings import Settings
from regraft.graft.options import MOST_BLENDED
from regraft.graft.settings import ModelSettings
from regraft.run.ranking import Criteria, keep_gain_for
from regraft.stages.evaluate.suite import KNOWLEDGE, EvalSuite, unknown_metric

_USUAL_TRIALS = 12


class TuneSettings(Settings):
    trials: int | None = Field(None, ge=1)
    """The most blends to score. Left out: 12, or no limit if `minutes` is set."""
    minutes: float | None = Field(None, gt=0)
    """The most time that the trials may take together. Reporting and the gate come on top."""
    metric: str | None = None
    """What the winner is best at. Left out: `evaluate.best_by`, else `questions`, `knowledge` or `domain_loss`."""
    keep_gain: float | None = Field(None, ge=0, le=1)
    """A blend can win only if it learned this share of what the best blend learned. Left out: 0.5."""
    keeping: list[str] = ["instructions", "stops"]
    """The metrics that a blend must keep."""
    keep: float = Field(0.95, ge=0, le=1)
    """The share of the instruct model's value that a blend should keep in each of those metrics."""
    checkpoints: int = Field(8, ge=1, le=MOST_BLENDED)
    """How many of the newest checkpoints may be averaged."""

    @property
    def most_trials(self) -> float:
        return self.trials or (math.inf if self.minutes else _USUAL_TRIALS)

    def criteria(self, suite: EvalSuite) -> Criteria:
        metric = self.metric or suite.settings.best_by
        keep_gain = keep_gain_for(metric) if self.keep_gain is None else self.keep_gain
        return Criteria(metric=metric, keeping=tuple(self.keeping), keep=self.keep, keep_gain=keep_gain)

    def check(self, suite: EvalSuite, model: ModelSettings) -> None:
        """Raises for `tune` settings that would otherwise fail only when training has ended."""
        if not (model.instruct or (model.base and model.residual)):
            raise UsageError(
                "tune compares with the instruct model. "
                "Set model.instruct, or set model.base as well as model.residual."
            )
        known = suite.metrics
        for name in (suite.searched_metric(self.criteria(suite)), *self.keeping):
            if "/" in name:
                raise UsageError(
                    f"tune chooses a blend on one half of each test, and cannot split lm-evaluation-harness's {name}. "
                    "Name other metrics in tune.metric and tune.keeping."
                )
            if name not in known:
                raise UsageError(f"tune: {unknown_metric(name, known)}")
            is_set = name in KNOWLEDGE and not suite.awaits_questions
            if (is_set or name == "questions") and len(suite.exam().items if is_set else suite.questions()) < 2:
                raise UsageError(
                    f"{suite.exam_file}: tune splits the questions in two, and needs a question for each half. "
                    "Add more questions, or set tune.metric to another metric."
                )

"""Scores blends that are built in memory. Each score is stored at once, so that none is measured twice."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from regraft.core.keys import key_of
from regraft.graft.options import GraftOptions
from regraft.graft.plan import Plan, plan_graft
from regraft.graft.sources import Source
from regraft.run.spec import inputs_key
from regraft.run.tuning import Measured, Metrics, read_trial, write_trial
from regraft.stages.evaluate.evaluator import Evaluator
from regraft.stages.evaluate.suite import Half

if TYPE_CHECKING:
    from regraft.inference.models import Candidate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trials:
    """Scores models on one half of the tests or, if `half` is None, on all of them."""

    evaluator: Evaluator
    half: Half | None = None
    harness: bool = False
    named: Sequence[str | None] = ()  # The metrics that the search goes by. They are measured even if they are slow.

    def of_blend(
        self, checkpoints: Sequence[Source], options: GraftOptions, only: Sequence[str] | None = None
    ) -> Measured:
        """Returns a blend's scores, in all metrics or in those that `only` names."""
        inputs = inputs_key(self.evaluator.residual_source.records())
        fingerprints = [checkpoint.record().fingerprint for checkpoint in checkpoints]
        model = [inputs, fingerprints, asdict(replace(options, search=None))]
        load = partial(self.evaluator.load_blend, model, partial(self.plan, checkpoints, options))
        return self._measured(model, load, only)

    def of_instruct(self) -> Measured:
        return self._measured(self.evaluator.references_key, self.evaluator.load_instruct, None)

    def plan(self, checkpoints: Sequence[Source], options: GraftOptions) -> Plan:
        first, *others = checkpoints
        return plan_graft(first, self.evaluator.residual_source, options, averaged_with=others, read_once=False)

    def _measured(self, model: object, load: "Callable[[], Candidate]", only: Sequence[str] | None) -> Measured:
        root, suite = self.evaluator.root, self.evaluator.suite
        only = only or suite.quick_metrics(self.named)
        key = key_of([model, suite.measuring_key(), self.half, self.harness, *only])
        if (measured := read_trial(root, key)) is None:
            started = time.monotonic()
            metrics = self.evaluator.scorer.measure(load(), harness=self.harness, half=self.half, only=only).metrics
            write_trial(root, key, measured := Measured(metrics=metrics, seconds=time.monotonic() - started))
        return measured


def in_short(metrics: Metrics) -> str:
    return ", ".join(f"{name} {measure.value:.3f}" for name, measure in metrics.items())

"""Scores blends that are built in memory. Each score is stored at once, so that none is measured twice."""

import gc
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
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

    def of_blend(self, checkpoints: Sequence[Source], options: GraftOptions) -> Measured:
        inputs, fingerprints = (
            self.evaluator.residual_source.records(),
            [checkpoint.record().fingerprint for checkpoint in checkpoints],
        )
        model = [inputs_key(inputs), fingerprints, asdict(replace(options, search=None))]
        return self._measured(model, lambda: self.evaluator.load_plan(self.plan(checkpoints, options)))

    def of_instruct(self) -> Measured:
        return self._measured(self.evaluator.references_key, self.evaluator.load_instruct)

    def plan(self, checkpoints: Sequence[Source], options: GraftOptions) -> Plan:
        first, *others = checkpoints
        return plan_graft(first, self.evaluator.residual_source, options, averaged_with=others, read_once=False)

    def _measured(self, model: object, load: "Callable[[], Candidate]") -> Measured:
        root, key = self.evaluator.root, key_of([model, self.evaluator.suite.measuring_key(), self.half, self.harness])
        if (measured := read_trial(root, key)) is None:
            started = time.monotonic()
            metrics = self.evaluator.measure(load(), harness=self.harness, half=self.half).metrics
            gc.collect()  # A model has cycles, and the next one needs its memory.
            write_trial(root, key, measured := Measured(metrics=metrics, seconds=time.monotonic() - started))
        return measured


def in_short(metrics: Metrics) -> str:
    return ", ".join(f"{name} {measure.value:.3f}" for name, measure in metrics.items())

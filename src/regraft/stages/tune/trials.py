"""Scores blends that are built in memory. Each score is stored at once, and none is measured twice."""

import gc
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

from regraft.core.errors import InputError
from regraft.core.keys import key_of
from regraft.graft.options import GraftOptions
from regraft.graft.plan import Plan, plan_graft
from regraft.graft.settings import SearchSettings
from regraft.graft.sources import Source
from regraft.run.ranking import Contender, Criteria, Values, rank
from regraft.run.scores import values_of
from regraft.run.spec import inputs_key
from regraft.run.tuning import Measured, Metrics, read_trial, write_trial
from regraft.stages.evaluate.evaluator import Evaluator
from regraft.stages.evaluate.suite import Half
from regraft.stages.evaluate.verdicts import trial_failures

if TYPE_CHECKING:
    from regraft.inference.models import Candidate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trials:
    evaluator: Evaluator
    half: Half | None = None
    harness: bool = False

    def of_blend(self, checkpoints: Sequence[Source], options: GraftOptions) -> Measured:
        inputs, fingerprints = (
            self.evaluator.residual_source.records(),
            [each.record().fingerprint for each in checkpoints],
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


def search_scale(
    evaluator: Evaluator, source: Source, options: GraftOptions, search: SearchSettings
) -> tuple[float, list[dict[str, float]]]:
    """`scale: auto`: returns the winning scale, and each scale that was tried with its scores."""
    suite, instruct = evaluator.suite, evaluator.instruct_scores().metrics
    metric = suite.searched_metric(Criteria(metric=search.metric))
    trials, curve = Trials(evaluator, harness=any("/" in name for name in (metric, *search.keeping))), {}
    for scale in sorted(set(search.scales)):
        metrics = trials.of_blend([source], replace(options, scale=scale)).metrics
        if metric not in metrics:
            raise InputError(f"{source.location}: {metric} could not be measured. Correct graft.search.metric.")
        curve[scale] = Contender(values_of(metrics), trial_failures(suite.settings.gate, metrics, instruct), scale < 1)
        log.info("scale %g: %s", scale, in_short(metrics))
    points = [{"scale": scale, **each.values} for scale, each in curve.items()]
    return winning_scale(curve, values_of(instruct), search), points


def winning_scale(curve: Mapping[float, Contender], instruct: Values, search: SearchSettings) -> float:
    """What is to be kept is measured against the best value at any scale. A tie goes to the scale nearest 1."""
    criteria = Criteria(metric=search.metric, keeping=tuple(search.keeping), keep=search.keep)
    if search.metric:  # The user has then given the whole rule.
        criteria = criteria.model_copy(update={"keep_gain": 0})
    nearest_last = dict(sorted(curve.items(), key=lambda point: (-abs(point[0] - 1), -point[0])))
    for_the_gain = {name: value for name, value in instruct.items() if name not in search.keeping}
    return rank(nearest_last, for_the_gain, criteria)[0].name


def in_short(metrics: Metrics) -> str:
    return ", ".join(f"{name} {each.value:.3f}" for name, each in metrics.items())

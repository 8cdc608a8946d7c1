"""The stage that scores each graft, and checks the scores against the quality gate."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from regraft.core.errors import InputError, explaining_os_errors
from regraft.core.process.pool import Progress
from regraft.inference.devices import fewest_with_room
from regraft.run.context import RunContext
from regraft.run.effort import Effort, JobSize
from regraft.run.keeping import Run
from regraft.run.model import scores_by_name
from regraft.run.scores import MARKING, TUNED, Scores, best_of, link_best, linked_best, values_of, withdraw_verdict
from regraft.run.spec import GraftSpec
from regraft.run.stage import Action, DiskNeed, Done, Section, Snapshot, Stage
from regraft.run.tuned import relink_best, scan_models
from regraft.stages.evaluate.effort import effort_of_scoring
from regraft.stages.evaluate.evaluator import Evaluator
from regraft.stages.evaluate.overview import scores_text
from regraft.stages.evaluate.settings import EvaluateSettings
from regraft.stages.evaluate.suite import EvalSuite

log = logging.getLogger(__name__)


def evaluator_of(context: RunContext) -> Evaluator | None:
    """Returns an evaluator that keeps off the GPUs of a running trainer. None if this run scores nothing."""
    suite, source = context.settings(EvalSuite), context.residual_source
    reserved = context.trainers_gpus if context.pool.beside_trainer.is_set() else frozenset()
    return Evaluator(context.root, suite, source, reserved) if suite and source else None


def _waits_for_trainer(context: RunContext, parameters: int) -> bool:
    """True if the trainer's GPUs are the only place where a model of that size can be scored."""
    suite, spare = context.settings(EvalSuite), context.spare_gpus
    return bool(
        suite and suite.settings.device == "auto" and spare is not None and not fewest_with_room(spare, parameters)
    )


class Evaluate(Stage):
    name = "evaluate"
    section = Section(
        "evaluate", EvaluateSettings, "If present, score each graft, and gate deletion. `{}` turns it on."
    )
    slot = "model"
    unfinished = "is not scored yet"
    waiver = "allow_gated"

    def check_settings(self, context: RunContext) -> None:
        if suite := context.settings(EvalSuite):
            suite.check(context.model, context.graft)

    def resolve(self, context: RunContext) -> RunContext:
        suite, source = context.settings(EvalSuite), context.residual_source
        if suite is None:
            return context
        whole = source and context.spare_gpus is not None and (source.residual or source.base)
        waits = _waits_for_trainer(context, whole.with_weights().weights().value_count if whole else 0)
        return replace(context, gate_key=suite.verdict_key(), models_wait_for_trainer=waits)

    def disk_need(self, context: RunContext, parameters: int) -> DiskNeed:
        retention = context.retention
        if not (retention and not retention.allow_gated and _waits_for_trainer(context, parameters)):
            return DiskNeed()
        why = (
            "no clean-up until training has ended, because scoring waits for the trainer's GPUs. Leave a GPU out of "
            "train.gpu_ids, or set evaluate.device: cpu, to score meanwhile"
        )
        return DiskNeed(why, delays_cleanup=True)

    def effort(self, context: RunContext, size: JobSize) -> Effort:
        suite = context.settings(EvalSuite)
        return effort_of_scoring(suite, size) if suite else Effort()

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        for model in snapshot.models if snapshot.context.gate_key else ():
            if model.awaits_scores:
                yield Action(self, model.name, model, model.graft_facts.written_ns)

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done:
        evaluator = evaluator_of(context)
        assert evaluator
        scores = context.pool.call(action.name, partial(_score, evaluator, action.name, context.read_spec()))
        if scores.judged_with != context.gate_key:
            raise InputError(
                f"{action.name}: the evaluation's data changed during the run. Run the same command again."
            )
        if scores.gate_failures:
            log.warning("%s failed the gate: %s", action.name, "; ".join(scores.gate_failures))
        payload = {"scores": values_of(scores.metrics), "gate_failures": scores.gate_failures}
        return Done(f"{action.name} is scored. {scores_text(scores)}", "graft.scored", payload)

    def finish(self, snapshot: Snapshot) -> None:
        """Updates ROOT/best. The best can change although nothing was scored, as when the tuned model is outdated."""
        root, best = snapshot.context.root, best_of(scores_by_name(snapshot.models))
        if (linked := linked_best(root)) != best:
            with suppress(OSError):  # No command relies on the link.
                link_best(root, best)
            if linked:
                log.warning("%s is no longer the best model of the run%s", linked, f": {best} is" if best else "")

    def holds(self, run: Run) -> dict[str, str]:
        return {
            model.name: "its graft awaits the gate" if model.awaits_scores else "its graft failed the gate"
            for model in run.models
            if model.awaits_scores or model.failed_the_gate
        }


def _score(evaluator: Evaluator, name: str, spec: GraftSpec | None) -> Scores:
    if name != TUNED:  # A tuned model is ranked only against the grafts that were measured as it was.
        with explaining_os_errors(evaluator.root):
            _withdraw_earlier_verdicts(evaluator.root, spec)
    scores = evaluator.evaluate(name)
    with explaining_os_errors(evaluator.root):
        relink_best(evaluator.root, spec)
    return scores


def _withdraw_earlier_verdicts(root: Path, spec: GraftSpec | None) -> None:
    """Has the models that an earlier release marked scored again, so that they are not ranked against newer scores."""
    for name, scores in scores_by_name(scan_models(root, spec)).items():
        if scores.marking != MARKING:
            withdraw_verdict(root, name)

"""The stage that scores each graft, and checks the scores against the quality gate."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from regraft.core.errors import InputError, explaining_os_errors
from regraft.core.process.pool import Progress
from regraft.run.context import RunContext
from regraft.run.keeping import Run
from regraft.run.model import scores_by_name
from regraft.run.scores import Scores, best_of, link_best, linked_best, values_of
from regraft.run.spec import GraftSpec
from regraft.run.stage import Action, Done, Section, Snapshot, Stage
from regraft.run.tuned import relink_best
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


class Evaluate(Stage):
    name = "evaluate"
    section = Section(
        "evaluate", EvaluateSettings, "If present, score each graft, and gate deletion. `{}` is the default."
    )
    slot = "model"
    unfinished = "is not scored yet"
    waiver = "allow_gated"

    def check_settings(self, context: RunContext) -> None:
        if suite := context.settings(EvalSuite):
            suite.check(context.model, context.graft)

    def resolve(self, context: RunContext) -> RunContext:
        suite = context.settings(EvalSuite)
        return replace(context, gate_key=suite.verdict_key()) if suite else context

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
    scores = evaluator.evaluate(name)
    with explaining_os_errors(evaluator.root):
        relink_best(evaluator.root, spec)
    return scores

"""Scores a graft, and holds it against the gate."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from regraft.core.errors import InputError, explaining_os_errors
from regraft.core.process.pool import Progress
from regraft.run.context import RunContext
from regraft.run.retention.settings import RetentionSettings
from regraft.run.scan import scores_by_name
from regraft.run.scores import Scores, best_of, link_best, linked_best, values_of
from regraft.run.spec import GraftSpec
from regraft.run.stage import Action, Done, Snapshot, Stage
from regraft.run.tuned import relink_best
from regraft.stages.evaluate.evaluator import Evaluator
from regraft.stages.evaluate.overview import cells

log = logging.getLogger(__name__)


class Evaluate(Stage):
    name = "evaluate"
    slot = "model"
    unfinished = "is not scored yet"

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        for status in snapshot.models if snapshot.context.suite_key else ():
            if status.awaits_scores:
                yield Action(self, status.name, status, status.facts.graft.written_ns)

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done:
        evaluator = context.evaluator
        assert evaluator
        call = partial(_score, evaluator, action.name, context.read_spec())
        scores = context.pool.call(action.name, call)
        if scores.judged_with != context.suite_key:
            raise InputError(f"{action.name}: the evaluation's data changed during the run. Run it again.")
        if scores.gate_failures:
            log.warning("%s failed the gate: %s", action.name, "; ".join(scores.gate_failures))
        shown = "; ".join(f"{metric}: {text}" for metric, text in cells(scores).items())
        payload = {"scores": values_of(scores.metrics), "gate_failures": scores.gate_failures}
        return Done(f"{action.name} is scored. {shown}", "graft.scored", payload)

    def holds_from_clean_up(self, retention: RetentionSettings) -> bool:
        return not retention.allow_gated

    def finish(self, snapshot: Snapshot) -> None:
        """The best can change although nothing was scored, as when the tuned model is outdated."""
        root, best = snapshot.context.root, best_of(scores_by_name(snapshot.models))
        if (linked := linked_best(root)) != best:
            with suppress(OSError):  # No command goes by the link.
                link_best(root, best)
            if linked:
                log.warning("%s is no longer the best%s", linked, f": {best} is" if best else "")


def _score(evaluator: Evaluator, name: str, spec: GraftSpec | None) -> Scores:
    scores = evaluator.evaluate(name)
    with explaining_os_errors(evaluator.root):
        relink_best(evaluator.root, spec)
    return scores

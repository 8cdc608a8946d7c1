"""Searches for the run's best blend, once no more checkpoints can come, and writes it to ROOT/tuned."""

import logging
from collections.abc import Iterator
from functools import partial

from regraft.core.formatting import counted
from regraft.core.keys import key_of
from regraft.core.process.pool import Progress
from regraft.run.classify import State
from regraft.run.context import RunContext
from regraft.run.scan import scores_by_name
from regraft.run.scores import TUNED, best_of
from regraft.run.stage import Action, Done, Snapshot, Stage
from regraft.run.tuned import with_weights
from regraft.run.tuning import Tuning, rank_trials
from regraft.stages.tune.tuner import tune

log = logging.getLogger(__name__)


class Tune(Stage):
    name = "tune"
    slot = "model"
    label = "{stage}"
    subject = "tune"

    def begin(self, context: RunContext) -> None:
        if not context.tends_checkpoints:  # Else the graft stage does.
            context.remember_inputs()

    def look(self, snapshot: Snapshot) -> dict[str, object]:
        """What a search would start from, if one is due."""
        context, tuned = snapshot.context, snapshot.tuned
        if not (context.tune and snapshot.spec and snapshot.checkpoints):
            return {}
        if tuned and tuned.state is State.GRAFTED and tuned.tuning and _is_done(tuned.tuning, context):
            return {}
        newest = with_weights([*snapshot.checkpoints.values()])[:1]
        return {TUNED: (snapshot.spec.key(""), *(each.weights_key for each in newest))}

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        # A schedule comes back when the trainer has ended, and a run that has failed is to end soon.
        waits = snapshot.context.mode == "scheduled" and snapshot.trainer_needs
        if not (waits or snapshot.context.training_failed.is_set()):
            for name, inputs in self.found(snapshot).items():
                yield Action(self, name, inputs=inputs, lock=name, last=True)

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done:
        assert context.tune
        assert context.evaluator
        call = partial(tune, context.evaluator, context.tune, context.graft, _settings_key(context))
        tuning = context.pool.call("tune", call, progress)
        mix = tuning.trials[tuning.winner].mix
        payload = {**mix._asdict(), "verdict": tuning.verdict}
        return Done(f"the winner of {counted(len(tuning.trials), 'trial')} is written", "run.tuned", payload)

    def finish(self, snapshot: Snapshot) -> None:
        context, tuned = snapshot.context, snapshot.tuned
        if context.tune and tuned and tuned.tuning and tuned.state is State.GRAFTED and context.mode != "scheduled":
            log.info("%s is %s", TUNED, tuned.tuning.trials[tuned.tuning.winner].mix)
            for row in tuned.tuning.reported_rows():
                log.info("  %s: %s", row.pop("model"), "; ".join(f"{metric} {text}" for metric, text in row.items()))
            log.info("%s", tuned.tuning.verdict)
            for warning in tuned.tuning.warnings:
                log.warning("%s", warning)
            if (best := best_of(scores_by_name(snapshot.models))) not in (TUNED, None):
                log.info("on the whole of the tests, the graft of %s ranks above %s", best, TUNED)


def _settings_key(context: RunContext) -> str:
    """Covers the criteria in force, so that writing a default out changes nothing."""
    assert context.tune
    assert context.suite
    budget = context.tune.model_dump(include={"trials", "minutes", "checkpoints"}, exclude_defaults=True)
    return _key_with(context, [budget, context.tune.criteria(context.suite).model_dump()])


def _key_with(context: RunContext, settings: object) -> str:
    plain = context.graft.options()
    return key_of([settings, context.suite_key, plain.scale, plain.domain_scale])


def _is_done(tuning: Tuning, context: RunContext) -> bool:
    """An earlier release's search with these settings counts as done if its winner is still the right one."""
    assert context.tune
    assert context.suite
    if tuning.settings == _settings_key(context):
        return True
    criteria = context.tune.criteria(context.suite)
    written = context.tune.model_dump(exclude_defaults=True, exclude={"keep_gain"})
    earlier_keys = [_key_with(context, each) for each in (written, written | {"keep_gain": criteria.keep_gain})]
    if tuning.settings not in earlier_keys or tuning.criteria != criteria or tuning.objections:
        return False
    return rank_trials(tuning.trials, tuning.instruct, criteria)[0].name == tuning.trials[tuning.winner].mix

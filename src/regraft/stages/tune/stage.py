"""The stage that searches for the run's best blend once no more checkpoints can come, and writes it to ROOT/tuned."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from regraft.core.formatting import counted
from regraft.core.keys import key_of
from regraft.core.process.pool import Progress
from regraft.run.classify import State
from regraft.run.context import RunContext, ScaleSearch
from regraft.run.effort import Effort, JobSize
from regraft.run.model import scores_by_name
from regraft.run.scores import TUNED, best_of
from regraft.run.stage import Action, DiskNeed, Done, Section, Snapshot, Stage
from regraft.run.tuned import with_weights
from regraft.run.tuning import Tuning, rank_trials
from regraft.stages.evaluate.effort import scoring
from regraft.stages.evaluate.stage import evaluator_of
from regraft.stages.evaluate.suite import EvalSuite
from regraft.stages.tune.scale import search_scale
from regraft.stages.tune.settings import TuneSettings
from regraft.stages.tune.tuner import tune

_MOST_BLENDS = 100  # The search has about this many blends to try.

log = logging.getLogger(__name__)


class Tune(Stage):
    name = "tune"
    slot = "model"
    label = "{stage}"
    subject = "tune"
    section = Section(
        "tune",
        TuneSettings,
        "If present, end with a search for the best blend, which goes to `tuned`. `{}` turns it on.",
    )

    def check_settings(self, context: RunContext) -> None:
        if (settings := context.settings(TuneSettings)) and (suite := context.settings(EvalSuite)):
            settings.check(suite, context.model)

    def disk_need(self, context: RunContext, parameters: int) -> DiskNeed:
        return DiskNeed("the tuned model", models=1) if context.settings(TuneSettings) else DiskNeed()

    def effort(self, context: RunContext, size: JobSize) -> Effort:
        settings, suite = context.settings(TuneSettings), context.settings(EvalSuite)
        if not (settings and suite):
            return Effort()
        # A trial takes half of the tests, or less if it is dropped. The plain graft and the winner count as grafts.
        work = scoring(suite, size, min(settings.most_trials, _MOST_BLENDS) - 1, share=0.35)
        return Effort([work], processes=1, most_seconds=settings.minutes and 60 * settings.minutes)

    def resolve(self, context: RunContext) -> RunContext:
        searches_scale = context.graft.scale == "auto" and context.settings(EvalSuite) is not None
        writes_tuned = context.settings(TuneSettings) is not None
        return replace(context, writes_tuned=writes_tuned, scale_search=_scale_search if searches_scale else None)

    def begin(self, context: RunContext) -> None:
        if not context.tends_checkpoints:  # In the other flows, the graft stage does this.
            context.remember_inputs()

    def look(self, snapshot: Snapshot) -> dict[str, object]:
        """Returns one entry if a tuning search is due, and else none.

        Its value changes when the inputs, the graft's settings or the newest checkpoint do.
        """
        context, tuned = snapshot.context, snapshot.tuned
        if not (context.writes_tuned and snapshot.spec and snapshot.checkpoints):
            return {}
        if tuned and tuned.state is State.GRAFTED and tuned.tuning and _is_done(tuned.tuning, context):
            return {}
        newest = with_weights([*snapshot.checkpoints.values()])[:1]
        return {TUNED: (snapshot.spec.key(""), *(model.weights_key for model in newest))}

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        # A schedule comes back when the trainer has ended, and a run that has failed is to end soon.
        waits = snapshot.context.mode == "scheduled" and snapshot.trainer_needs
        if not (waits or snapshot.context.training_failed.is_set()):
            for name, inputs in self.found(snapshot).items():
                yield Action(self, name, inputs=inputs, lock=name, last=True)

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done:
        settings, evaluator = context.settings(TuneSettings), evaluator_of(context)
        assert settings
        assert evaluator
        call = partial(tune, evaluator, settings, context.graft, _settings_key(context))
        tuning = context.pool.call("tune", call, progress)
        mix = tuning.trials[tuning.winner].mix
        payload = {**mix._asdict(), "verdict": tuning.verdict}
        return Done(f"the winner of {counted(len(tuning.trials), 'trial')} is written", "run.tuned", payload)

    def finish(self, snapshot: Snapshot) -> None:
        context, tuned = snapshot.context, snapshot.tuned
        if (
            context.writes_tuned
            and tuned
            and tuned.tuning
            and tuned.state is State.GRAFTED
            and context.mode != "scheduled"
        ):
            log.info("%s is %s", TUNED, tuned.tuning.trials[tuned.tuning.winner].mix)
            for row in tuned.tuning.reported_rows():
                log.info("  %s: %s", row.pop("model"), "; ".join(f"{metric} {text}" for metric, text in row.items()))
            log.info("%s", tuned.tuning.verdict)
            for warning in tuned.tuning.warnings:
                log.warning("%s", warning)
            if (best := best_of(scores_by_name(snapshot.models))) not in (TUNED, None):
                log.info(
                    "the search chose its blend on half of the tests. On all of them, the graft of %s ranks above %s",
                    best,
                    TUNED,
                )


def _scale_search(context: RunContext) -> ScaleSearch:
    evaluator = evaluator_of(context)
    assert evaluator
    return partial(search_scale, evaluator, context.graft.search)


def _settings_key(context: RunContext) -> str:
    """Returns a key of the settings that a tuning search depends on.

    It covers the criteria in force, so that writing a default value into the config does not change the key.
    """
    settings, suite = context.settings(TuneSettings), context.settings(EvalSuite)
    assert settings
    assert suite
    budget = settings.model_dump(include={"trials", "minutes", "checkpoints"}, exclude_defaults=True)
    return _key_with(context, [budget, settings.criteria(suite).model_dump()])


def _key_with(context: RunContext, settings: object) -> str:
    plain = context.graft.options()
    return key_of([settings, context.gate_key, plain.scale, plain.domain_scale])


def _is_done(tuning: Tuning, context: RunContext) -> bool:
    """True if the stored tuning search was made with today's settings, and so need not be repeated.

    A search by release 0.1 counts only if today's ranking would choose the same blend.
    """
    settings, suite = context.settings(TuneSettings), context.settings(EvalSuite)
    assert settings
    assert suite
    if tuning.settings == _settings_key(context):
        return True
    criteria = settings.criteria(suite)
    written = settings.model_dump(exclude_defaults=True, exclude={"keep_gain"})
    earlier_keys = [_key_with(context, spelling) for spelling in (written, written | {"keep_gain": criteria.keep_gain})]
    if tuning.settings not in earlier_keys or tuning.criteria != criteria or tuning.objections:
        return False
    return rank_trials(tuning.trials, tuning.instruct, criteria)[0].name == tuning.trials[tuning.winner].mix

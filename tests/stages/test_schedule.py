"""The scheduler and the summary, on the product's own stages, with no disk and no clock."""

import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from regraft.core.errors import BusyError, InputError, TransientError, UnfinishedError
from regraft.flows.stages import STAGES
from regraft.graft.options import GraftOptions
from regraft.graft.settings import GraftSettings
from regraft.run.classify import State
from regraft.run.context import RunContext
from regraft.run.facts import Facts
from regraft.run.keeping import Stages
from regraft.run.model import CheckpointModel
from regraft.run.retention.settings import RetentionSettings
from regraft.run.settings import MergeSettings
from regraft.run.spec import GraftSpec
from regraft.run.stage import Done, Snapshot, VanishedError
from regraft.stages.destinations.settings import PublishSettings
from regraft.tasks.scheduler.graph import Graph
from regraft.tasks.scheduler.schedule import Outcome, schedule
from regraft.tasks.scheduler.summary import conclude

GRAPH, NOW = Graph(STAGES), 1000.0
PENDING, GRAFTED = {"state": State.PENDING}, {"state": State.GRAFTED}
UNREAD, UNSCORED = GRAFTED | {"awaits_read_back": True}, GRAFTED | {"awaits_scores": True}
DELETE = SimpleNamespace(deletes_graft=False)


def world(
    *checkpoints, found=None, fingerprint="", changed=0.0, is_watching=False, trainer_needs=0, room=100, **context
):
    """The checkpoints are called a, b, c. `found` gives a stage the names that its look finds."""
    statuses = {
        name: CheckpointModel(
            checkpoint=SimpleNamespace(name=name, last_change=changed), facts=Facts(fingerprint), **each
        )
        for name, each in zip("abc", checkpoints, strict=False)
    }
    values = {"graft": lambda name: 40, "clean up": lambda name: DELETE, "back up": lambda name: False}
    values["publish"] = lambda name: statuses[name].awaits_scores
    looks = {
        stage: {name: values.get(stage, statuses.get)(name) for name in names} for stage, names in (found or {}).items()
    }
    stages = Stages(STAGES, [context.pop("publish", PublishSettings())])
    settings = RunContext(
        Path("/run"), stages=stages, **{"gate_key": "key", "retention": RetentionSettings(), **context}
    )
    return Snapshot(
        settings,
        GraftSpec({}, GraftOptions()),
        statuses,
        looks,
        is_watching=is_watching,
        trainer_needs=trainer_needs,
        room=room,
    )


def action(snapshot, label):
    return next(each for stage in STAGES for each in stage.todo(snapshot) if " ".join(each.id) == label)


def decide(snapshot, running=(), resting=(), ended=None, now=NOW):
    """`ended` gives each action's outcomes, as keyword arguments."""
    busy = [action(snapshot, label) for label in (*running, *resting)]
    return schedule(GRAPH, snapshot, busy, outcomes(snapshot, ended), now, {each.id for each in busy[len(running) :]})


def outcomes(snapshot, ended):
    actions = {label: action(snapshot, label) for label in ended or {}}
    return {each.id: [Outcome(each.inputs, NOW, **one) for one in ended[label]] for label, each in actions.items()}


def starts(*arguments, **options):
    return sorted(" ".join(each.id) for each in decide(*arguments, **options).actions)


def test_stages_overlap_and_each_takes_the_oldest_first():
    assert starts(world(PENDING, PENDING, PENDING)) == ["graft a"]
    assert starts(world(PENDING, PENDING, PENDING, merge=MergeSettings(parallel=2))) == ["graft a", "graft b"]
    assert starts(world(UNSCORED, UNREAD, PENDING)) == ["evaluate a", "graft c", "verify b"]


def test_an_action_that_waits_to_retry_holds_no_slot_and_is_not_started_twice():
    assert starts(world(PENDING, PENDING), running=["graft a"]) == []
    assert starts(world(PENDING, PENDING), resting=["graft a"]) == ["graft b"]


def test_a_search_for_the_scale_and_an_evaluation_never_hold_a_model_at_once():
    snapshot = world(UNSCORED, PENDING, PENDING, graft=GraftSettings(scale="auto"), merge=MergeSettings(parallel=4))
    assert starts(snapshot) == ["evaluate a"]
    assert starts(snapshot, running=["graft b"]) == []


@pytest.mark.parametrize(
    ("checkpoint", "found", "waiver"),
    [
        (UNREAD, {}, None),
        (UNSCORED, {}, "allow_gated"),
        (GRAFTED, {"publish": "a"}, "allow_unpublished"),
        (GRAFTED, {"back up": "a"}, "allow_unpublished"),
    ],
)
def test_a_stage_that_is_not_done_holds_its_checkpoint_from_clean_up(checkpoint, found, waiver):
    def cleans(**retention):
        return "clean up a" in starts(
            world(checkpoint, found=found | {"clean up": "a"}, retention=RetentionSettings(**retention))
        )

    waivers = ("allow_gated", "allow_unpublished")
    assert not cleans()
    assert [each for each in waivers if cleans(**{each: True})] == ([waiver] if waiver else [])


def test_nothing_is_built_on_a_graft_that_is_about_to_be_made_again():
    snapshot = world(UNSCORED, found={"clean up": "a", "publish": "a"}, merge=MergeSettings(skip_done=False))
    assert starts(snapshot) == ["graft a"]
    assert starts(snapshot, ended={"graft a": [{"done": Done()}]}) == ["evaluate a"]
    assert starts(snapshot, running=["evaluate a"]) == []


@pytest.mark.parametrize("stage", ["graft", "evaluate"])
def test_a_loss_is_reported_once_although_a_scan_saw_the_checkpoint_half_deleted(stage):
    half_deleted = world({"state": State.INCOMPLETE}, fingerprint="fewer files")
    gone = replace(half_deleted, checkpoints={}, vanished=half_deleted.checkpoints)
    assert starts(gone) == ["graft a"]
    reported = {(stage, "a"): [Outcome("all files", NOW, error=VanishedError("it vanished"))]}
    assert schedule(GRAPH, gone, [], reported, NOW).actions == []
    assert "it vanished" in str(conclude(GRAPH, gone, reported).error)


def test_what_has_used_up_its_retries_is_offered_again_only_in_a_watch_or_with_other_inputs():
    transient = {"graft a": [{"error": TransientError()}]}
    watched = {"graft a": [{"error": TransientError(), "was_watching": True}]}
    permanent = {"graft a": [{"error": InputError(), "was_watching": True}]}
    watch = world(PENDING, is_watching=True)
    assert (
        decide(world(PENDING), ended=transient, now=1e9) == decide(watch, ended=permanent, now=1e9) == decide(world())
    )
    assert (starts(watch, ended=watched), decide(watch, ended=watched).wake) == ([], NOW + 120)
    assert starts(watch, ended=watched, now=NOW + 120) == starts(world(PENDING), ended=watched) == ["graft a"]
    assert schedule(GRAPH, world(PENDING, fingerprint="new"), [], outcomes(watch, permanent), NOW).actions


def test_a_lock_is_asked_for_again_soon_and_work_that_never_lasts_is_given_up():
    assert NOW < decide(world(PENDING), ended={"graft a": [{"error": BusyError()}]}).wake <= NOW + 1
    assert starts(world(PENDING), ended={"graft a": [{"done": Done()}]}) == ["graft a"]
    assert starts(world(PENDING), ended={"graft a": [{"done": Done()}] * 3}) == []


@pytest.mark.parametrize(
    ("mode", "seconds", "waits"),
    [("once", 60, True), ("once", 61, False), ("watch", 999, True), ("scheduled", 1, False)],
)
def test_a_checkpoint_that_just_changed_is_waited_for_as_the_mode_allows(mode, seconds, waits):
    decision = decide(world(PENDING, changed=NOW, mode=mode, merge=MergeSettings(stable_seconds=seconds)))
    assert (decision.actions, decision.wake) == ([], NOW + seconds if waits else math.inf)


def test_a_graft_waits_unless_the_trainers_next_checkpoint_would_still_fit():
    two = {"found": {"graft": "ab"}, "merge": MergeSettings(parallel=2)}
    assert starts(world(PENDING, PENDING, trainer_needs=20, **two)) == ["graft a", "graft b"]
    assert starts(world(PENDING, PENDING, trainer_needs=60, **two)) == ["graft a"]
    decision = decide(world(PENDING, PENDING, trainer_needs=61, **two))
    assert not decision.actions
    assert "the trainer's next checkpoint 61 B" in decision.notices["room a"][1]


def test_with_no_trainer_a_graft_that_lacks_room_waits_for_clean_up_and_is_then_tried():
    assert starts(world(GRAFTED, PENDING, room=1, found={"graft": "b", "clean up": "a"})) == ["clean up a"]
    assert starts(world(GRAFTED, PENDING, room=1, found={"graft": "b"})) == ["graft b"]


def test_the_best_is_published_only_once_no_better_can_come():
    best = {"found": {"publish": "a"}, "publish": PublishSettings(grafts="best")}
    assert starts(world(GRAFTED, is_watching=True, **best)) == []
    assert starts(replace(world(GRAFTED, **best), is_whole=False)) == []
    assert starts(world(GRAFTED, UNSCORED, **best)) == ["evaluate b"]
    assert starts(world(GRAFTED, UNSCORED, **best), ended={"evaluate b": [{"error": InputError()}]}) == ["publish a"]


def test_a_failure_counts_unless_another_process_has_done_the_work_since():
    before, failed = world(PENDING, GRAFTED, found={"clean up": "b"}), [{"error": TransientError("the disk is full")}]
    graft, cleaning = outcomes(before, {"graft a": failed}), outcomes(before, {"clean up b": failed})
    assert "1 failed" in str(conclude(GRAPH, before, graft).error)
    assert conclude(GRAPH, world(GRAFTED, GRAFTED), graft).error is None
    assert "b: the disk is full" in str(conclude(GRAPH, world(GRAFTED, GRAFTED), cleaning).error)


def test_work_that_is_left_is_unfinished_except_in_a_schedule():
    snapshot = world(PENDING, UNSCORED, found={"publish": "b"})
    error = conclude(GRAPH, snapshot, {}).error
    assert isinstance(error, UnfinishedError)
    assert "a is not grafted yet; b is not scored yet. " in str(error)
    assert conclude(GRAPH, replace(snapshot, context=replace(snapshot.context, mode="scheduled")), {}).error is None

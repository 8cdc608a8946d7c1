"""What became of each checkpoint, and whether the run may call itself a success. Reads nothing."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from regraft.checkpoints.layouts.places import export_of
from regraft.core.errors import BusyError, InputError, RegraftError, UnfinishedError
from regraft.core.formatting import counted, few, size_text
from regraft.run.classify import State
from regraft.run.ranking import NONE_IS_GOOD
from regraft.run.scan import CheckpointStatus, scores_by_name
from regraft.run.scores import TUNED, best_of, why_none_is_best
from regraft.run.stage import Done, Snapshot
from regraft.run.tuned import chosen_model
from regraft.tasks.scheduler.graph import Graph
from regraft.tasks.scheduler.schedule import Outcomes, open_actions

_BROKEN = (State.FAILED, State.DAMAGED, State.REFUSED, State.UNREADABLE)


@dataclass(frozen=True)
class Conclusion:
    summary: str
    warnings: list[str]
    error: RegraftError | None  # If anything failed or is unfinished.


def conclude(graph: Graph, snapshot: Snapshot, outcomes: Outcomes) -> Conclusion:
    root, mode, summary = snapshot.context.root, snapshot.context.mode, _summary(snapshot, outcomes)
    failed, unfinished = _of_the_actions(graph, snapshot, outcomes)
    warnings = list(_warnings(snapshot))
    for status in snapshot.models:
        name, problem = status.name, _problem(status, snapshot)
        if not _counts(status, snapshot):
            warnings += [f"{name} is {status.label}: {status.detail}"] if problem or status.detail else []
        elif problem and mode == "scheduled" and name not in snapshot.awaited and status.state is not State.UNREADABLE:
            warnings.append(f"{name} is still {status.label}: {status.detail}")  # A schedule fails for it only once.
        elif problem:
            failed.setdefault(name, problem)
        elif status.state is State.INCOMPLETE:
            unfinished.append(f"{name} is incomplete: {status.detail}")
    why_no_best = _why_no_best(snapshot)
    if why_no_best and not failed and mode == "scheduled" and not snapshot.awaited:
        warnings.append(why_no_best)
        why_no_best = None
    error: RegraftError | None = None
    if failed:
        lines = [problem if name in problem else f"{name}: {problem}" for name, problem in failed.items()]
        lines += [why_no_best] if why_no_best else []
        error = RegraftError("\n  ".join([f"{root}: {len(failed)} failed ({summary}):", *lines, *unfinished]))
    elif why_no_best:
        error = RegraftError("\n  ".join([f"{root}: {why_no_best}", *unfinished]))
    elif unfinished and mode != "scheduled":
        error = UnfinishedError(f"{root}: {'; '.join(unfinished)}. Run the same command again later.")
    elif not snapshot.checkpoints and mode in ("once", "tune"):
        advice = "Check the path, or wait for some with --watch." if mode == "once" else "Check the path."
        folder = snapshot.saves_in or root
        error = InputError(f"{folder}: holds no checkpoint, such as checkpoint-100. {snapshot.passed_over or advice}")
    return Conclusion(summary, warnings, error)


def table(snapshot: Snapshot, outcomes: Outcomes) -> list[dict[str, str]]:
    failures = {name: str(each[-1].error) for (_, name), each in outcomes.items() if _has_failed(each[-1].error)}
    achieved: dict[str, list[Done]] = {}
    for name, done in _achieved(outcomes):
        achieved.setdefault(name, []).append(done)

    def row(status: CheckpointStatus, done: list[Done]) -> dict[str, str]:
        seconds = [each.graft_seconds for each in done if each.graft_seconds is not None]
        url = next((each.published for each in reversed(done) if each.published), "")
        return {
            "checkpoint": status.name,
            "state": State.FAILED.value if status.state is State.PENDING and status.name in failures else status.label,
            "size": size_text(status.checkpoint.size),
            "graft size": size_text(status.manifest.size) if status.manifest else "",
            "graft time": f"{seconds[-1]:.1f} s" if seconds else "",
            "freed": size_text(sum(each.freed for each in done)),
            "note": failures.get(status.name) or status.detail or url,
        }

    return [row(status, achieved.get(status.name, [])) for status in snapshot.models]


def next_steps(statuses: Sequence[CheckpointStatus]) -> list[str]:
    """Where the model is, and how to try it."""
    if chosen := chosen_model(statuses):
        command = "evaluate {} --quick" if chosen.label == "exported" else "chat {}"
        exported = [f"Its GGUF is in {export_of(chosen.graft)}"] if chosen.export else []
        return [
            f"The model is in {chosen.graft}",
            *exported,
            f"Try it: regraft {command.format(shlex.quote(str(chosen.graft)))}",
        ]
    saved = [each for each in statuses if each.state is State.PENDING and each.checkpoint.step is not None]
    if not saved:
        return []
    path = saved[-1].checkpoint.path
    return [f"The checkpoint is in {path}", f"Try it: regraft evaluate {shlex.quote(str(path))} --quick"]


def _of_the_actions(graph: Graph, snapshot: Snapshot, outcomes: Outcomes) -> tuple[dict[str, str], list[str]]:
    """The failures by their subjects, and what is unfinished."""
    left = {stage: {action.name for action in open_actions(stage, snapshot, outcomes)} for stage in graph}
    stages, failed, has_failed = {stage.name: stage for stage in graph}, {}, set()
    for (stage_name, name), (*_, last) in outcomes.items():
        stage = stages[stage_name]
        is_left = any(name in left[each] for each in (stage, *graph.upstream[stage]))
        if _has_failed(last.error) and (is_left or not stage.failure_may_lapse):
            failed[stage.subject.format(name)] = str(last.error) or repr(last.error)
            has_failed.add(name)
    unfinished = [
        f"{stage.subject.format(name)} {stage.unfinished}"
        for stage in graph
        for name in sorted(left[stage] - has_failed)
        if not any(name in left[earlier] for earlier in graph.upstream[stage])
    ]
    return failed, [*unfinished, *(each for stage in graph for each in stage.shortfalls(snapshot))]


def _has_failed(error: BaseException | None) -> bool:
    return error is not None and not isinstance(error, BusyError)


def _counts(status: CheckpointStatus, snapshot: Snapshot) -> bool:
    """Whether the run fails with it. A run that tunes is judged by its winner, not by the gate on plain grafts."""
    context = snapshot.context
    if status is snapshot.tuned:
        return context.tune is not None
    return context.tends_checkpoints and not (context.tune and status.label == "gated")


def _why_no_best(snapshot: Snapshot) -> str | None:
    """Returns the failure of a run that has scores and no model to show for them, with what to do about it.

    The verdicts of an earlier command count too.
    """
    context, models, all_scores = snapshot.context, list(snapshot.models), scores_by_name(snapshot.models)
    awaits_search = context.tune and TUNED not in all_scores
    if awaits_search or not context.residual_source or chosen_model(models):
        return None
    if not (cause := why_none_is_best(all_scores)):
        return None
    advice = "`regraft tune` searches for a blend that does"
    if TUNED in all_scores:
        advice = (
            "Give the search more trials, or train again with more data.replay or, if too little was learned, longer. "
            "To accept less, lower tune.keep_gain, or tune.keep and evaluate.gate"
        )
    return f"{NONE_IS_GOOD}, so none is the best. {cause}. {advice}."


def _problem(status: CheckpointStatus, snapshot: Snapshot) -> str | None:
    if status.scores and status.scores.gate_failures and snapshot.context.suite:
        if status is snapshot.tuned:
            return f"the winner failed the gate, so it is kept, and is not the best: {status.detail}."
        return f"its graft failed the gate, so it and its checkpoint are kept: {status.detail}."
    if status.state is State.FAILED:
        return f"{status.detail} It is tried again once its inputs change, or with SKIP_DONE=0."
    return status.detail if status.state in _BROKEN else None


def _warnings(snapshot: Snapshot) -> Iterator[str]:
    context, statuses = snapshot.context, snapshot.checkpoints.values()
    if not context.tends_checkpoints:
        return
    if not context.redo_final and (outdated := [each.name for each in statuses if each.outdated and each.undo]):
        yield f"{few(outdated)} is cleaned up, so its graft stays as it was made. --redo-final makes it again"
    for status in statuses:
        if status.state is State.LEGACY:
            yield f"{status.name} is legacy: {status.detail}"
        elif status.state is State.FINAL and status.detail and not _problem(status, snapshot):
            yield f"{status.name}: {status.detail}"
    if snapshot.passed_over and context.mode != "training" and (statuses or context.mode == "scheduled"):
        yield snapshot.passed_over
    if context.mode == "watch" and not statuses:
        yield f"no checkpoint appeared in {snapshot.saves_in}. Is it the trainer's folder?"


def _achieved(outcomes: Outcomes) -> Iterator[tuple[str, Done]]:
    return ((name, each.done) for (_, name), history in outcomes.items() for each in history if each.done)


def _summary(snapshot: Snapshot, outcomes: Outcomes) -> str:
    context, statuses, achieved = snapshot.context, list(snapshot.checkpoints.values()), list(_achieved(outcomes))
    source = context.residual_source
    states = Counter("saved" if each.state is State.PENDING and not source else each.label for each in statuses)
    grafted = len({name for name, done in achieved if done.graft_seconds is not None})
    verb = "exported" if source and not source.roles else "grafted"
    freed = sum(done.freed for _, done in achieved)
    parts = [
        ", ".join(f"{count} {state}" for state, count in states.items()) or "no checkpoints",
        f"this run {verb} {grafted} and freed {size_text(freed)}",
    ]
    if not context.tends_checkpoints:
        parts = [counted(len(statuses), "checkpoint")]
    if published := {name for name, done in achieved if done.published}:
        parts.append(f"it published {len(published)} to {context.publish.to}")
    if best := best_of(scores_by_name(snapshot.models)):
        parts.append(f"the best is {best}")
    if context.mode == "watch" and snapshot.is_short_of_last_step:
        parts.append("the trainer's last step was never seen")
    return "; ".join(parts)

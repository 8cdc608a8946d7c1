"""Sums up what became of each model, and whether the run has succeeded. Reads nothing from the disk."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from regraft.checkpoints.layouts.places import variants_of
from regraft.core.errors import BusyError, InputError, RegraftError, UnfinishedError
from regraft.core.formatting import counted, few, size_text
from regraft.run.classify import State
from regraft.run.model import CheckpointModel, Model, checkpoints_among, scores_by_name
from regraft.run.ranking import NONE_IS_GOOD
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
    error: RegraftError | None  # Set if anything failed or is unfinished.


def conclude(graph: Graph, snapshot: Snapshot, outcomes: Outcomes) -> Conclusion:
    root, mode, summary = snapshot.context.root, snapshot.context.mode, _summary(graph, snapshot, outcomes)
    failed, unfinished = _of_the_actions(graph, snapshot, outcomes)
    warnings = list(_warnings(snapshot))
    for model in snapshot.models:
        name, problem = model.name, _problem(model, snapshot)
        if not _counts(model, snapshot):
            warnings += [f"{name} is {model.label}: {model.detail}"] if problem or model.detail else []
        elif problem and mode == "scheduled" and name not in snapshot.awaited and model.state is not State.UNREADABLE:
            warnings.append(f"{name} is still {model.label}: {model.detail}")  # A schedule fails only once for it.
        elif problem:
            failed.setdefault(name, problem)
        elif model.state is State.INCOMPLETE:
            unfinished.append(f"{name} is incomplete: {model.detail}")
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
    """Returns the rows of the table of checkpoints in Prefect's UI."""
    failures = {
        name: str(history[-1].error) for (_, name), history in outcomes.items() if _has_failed(history[-1].error)
    }
    achieved: dict[str, list[Done]] = {}
    for name, done in _achieved(outcomes):
        achieved.setdefault(name, []).append(done)

    def row(model: Model, done: list[Done]) -> dict[str, str]:
        seconds = [result.graft_seconds for result in done if result.graft_seconds is not None]
        note = next((result.note for result in reversed(done) if result.note), "")
        return {
            "checkpoint": model.name,
            "state": State.FAILED.value if model.state is State.PENDING and model.name in failures else model.label,
            "size": size_text(model.checkpoint.size) if isinstance(model, CheckpointModel) else "",
            "graft size": size_text(model.manifest.size) if model.manifest else "",
            "graft time": f"{seconds[-1]:.1f} s" if seconds else "",
            "freed": size_text(sum(result.freed for result in done)),
            "note": failures.get(model.name) or model.detail or note,
        }

    return [row(model, achieved.get(model.name, [])) for model in snapshot.models]


def next_steps(models: Sequence[Model]) -> list[str]:
    """Returns the closing lines of a command: where the model is, and how to try it."""
    if chosen := chosen_model(models):
        command = "evaluate {} --quick" if chosen.label == "exported" else "chat {}"
        variants = [f"Its GGUF is in {variants_of(chosen.graft)}"] if chosen.variants else []
        return [
            f"The model is in {chosen.graft}",
            *variants,
            f"Try it: regraft {command.format(shlex.quote(str(chosen.graft)))}",
        ]
    saved = [model for model in checkpoints_among(models) if model.state is State.PENDING and model.step is not None]
    if not saved:
        return []
    path = saved[-1].checkpoint.path
    return [f"The checkpoint is in {path}", f"Try it: regraft evaluate {shlex.quote(str(path))} --quick"]


def _of_the_actions(graph: Graph, snapshot: Snapshot, outcomes: Outcomes) -> tuple[dict[str, str], list[str]]:
    """Returns the failed actions' errors by their subjects, and a line for each thing that is unfinished."""
    left = {stage: {action.name for action in open_actions(stage, snapshot, outcomes)} for stage in graph}
    stages, failed, has_failed = {stage.name: stage for stage in graph}, {}, set()
    for (stage_name, name), (*_, last) in outcomes.items():
        stage = stages[stage_name]
        is_left = any(name in left[related] for related in (stage, *graph.upstream[stage]))
        if _has_failed(last.error) and (is_left or not stage.failure_may_lapse):
            failed[stage.subject.format(name)] = str(last.error) or repr(last.error)
            has_failed.add(name)
    unfinished = [
        f"{stage.subject.format(name)} {stage.unfinished}"
        for stage in graph
        for name in sorted(left[stage] - has_failed)
        if not any(name in left[earlier] for earlier in graph.upstream[stage])
    ]
    return failed, [*unfinished, *(shortfall for stage in graph for shortfall in stage.shortfalls(snapshot))]


def _has_failed(error: BaseException | None) -> bool:
    return error is not None and not isinstance(error, BusyError)


def _counts(model: Model, snapshot: Snapshot) -> bool:
    """True if a problem with this model makes the flow run fail, and is not just a warning.

    A run that tunes is judged by the best blend that the tuning search found. A plain graft that misses the quality
    gate does not fail such a run.
    """
    context = snapshot.context
    if model is snapshot.tuned:
        return context.writes_tuned
    return context.tends_checkpoints and not (context.writes_tuned and model.label == "gated")


def _why_no_best(snapshot: Snapshot) -> str | None:
    """Returns the error message, with advice, for a run in which no scored model is good enough. Else None.

    Scores that an earlier command stored count too.
    """
    context, models, all_scores = snapshot.context, list(snapshot.models), scores_by_name(snapshot.models)
    awaits_search = context.writes_tuned and TUNED not in all_scores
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


def _problem(model: Model, snapshot: Snapshot) -> str | None:
    if model.scores and model.scores.gate_failures and snapshot.context.gate_key:
        if model is snapshot.tuned:
            return f"the winner failed the gate, so it is kept, and is not the best: {model.detail}."
        return f"its graft failed the gate, so it and its checkpoint are kept: {model.detail}."
    if model.state is State.FAILED:
        return f"{model.detail} It is tried again once its inputs change, or with --set merge.skip_done=false."
    return model.detail if model.state in _BROKEN else None


def _warnings(snapshot: Snapshot) -> Iterator[str]:
    context, models = snapshot.context, snapshot.checkpoints.values()
    if not context.tends_checkpoints:
        return
    if not context.redo_final and (outdated := [model.name for model in models if model.outdated and model.undo]):
        yield f"{few(outdated)}: cleaned up, so each graft stays as it was made. --redo-final makes it again"
    for model in models:
        if model.state is State.LEGACY:
            yield f"{model.name} is legacy: {model.detail}"
        elif model.state is State.FINAL and model.detail and not _problem(model, snapshot):
            yield f"{model.name}: {model.detail}"
    if snapshot.passed_over and context.mode != "training" and (models or context.mode == "scheduled"):
        yield snapshot.passed_over
    if context.mode == "watch" and not models:
        yield f"no checkpoint appeared in {snapshot.saves_in}. Is it the trainer's folder?"


def _achieved(outcomes: Outcomes) -> Iterator[tuple[str, Done]]:
    return ((name, outcome.done) for (_, name), history in outcomes.items() for outcome in history if outcome.done)


def _summary(graph: Graph, snapshot: Snapshot, outcomes: Outcomes) -> str:
    context, models, achieved = snapshot.context, list(snapshot.checkpoints.values()), list(_achieved(outcomes))
    source = context.residual_source
    states = Counter(
        "saved" if (model.state is State.PENDING and not source) or context.leaves_ungrafted(model) else model.label
        for model in models
    )
    grafted = len({name for name, done in achieved if done.graft_seconds is not None})
    verb = "exported" if source and not source.roles else "grafted"
    freed = sum(done.freed for _, done in achieved)
    counts = ", ".join(f"{count} {state}" for state, count in states.items())
    parts = [f"checkpoints: {counts}" if counts else "no checkpoints"]
    if source:
        parts.append(f"this run {verb} {grafted} and freed {size_text(freed)}")
    elif freed:
        parts.append(f"this run freed {size_text(freed)}")
    if not context.tends_checkpoints:
        parts = [counted(len(models), "checkpoint")]
    for stage in graph:
        of_stage = {action: history for action, history in outcomes.items() if action[0] == stage.name}
        if part := stage.summary(context, dict(_achieved(of_stage))):
            parts.append(part)
    if best := best_of(scores_by_name(snapshot.models)):
        parts.append(f"the best is {best}")
    if context.mode == "watch" and snapshot.is_short_of_last_step:
        parts.append("the trainer's last step was never seen")
    return "; ".join(parts)

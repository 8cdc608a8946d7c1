"""Reads ROOT/tuned as one more model of the run, and says which of the run's models is the one to use."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from regraft.core.errors import InputError
from regraft.graft.manifest import MANIFEST, Manifest
from regraft.graft.options import kind_of
from regraft.graft.settings import GraftSettings, ModelSettings
from regraft.run.classify import State, Verdict, with_scores
from regraft.run.facts import read_graft
from regraft.run.marks import Marks
from regraft.run.model import CheckpointModel, Model, TunedModel, checkpoints_among, scores_by_name
from regraft.run.record import record_of
from regraft.run.run_file import read_merge_settings, read_run_settings
from regraft.run.scan import scan
from regraft.run.scores import TUNED, best_of, content_key, link_best, ranking_of
from regraft.run.spec import GraftSpec
from regraft.run.tuning import Tuning, read_tuning


def scan_tuned(root: Path, checkpoints: Sequence[CheckpointModel], spec: GraftSpec | None) -> TunedModel | None:
    """Returns the tuned model, if there is one. With no `spec`, today's inputs are those that ROOT remembers."""
    if not (root / TUNED / MANIFEST).is_file() or (tuning := read_tuning(root)) is None:
        return None
    marks = Marks(root, TUNED)
    graft = read_graft(root / TUNED, TUNED, marks)
    is_the_winner = graft.manifest is not None and content_key(graft.manifest) == tuning.model
    if graft.refusal:
        verdict = Verdict(State.REFUSED, graft.refusal)
    elif graft.flaw or not (graft.manifest and is_the_winner):
        verdict = Verdict(State.PENDING, graft.flaw or "it is not what the last search wrote")
    elif change := _changed_checkpoint(tuning, checkpoints) or _changed_input(graft.manifest, spec or _stored(root)):
        verdict = Verdict(State.PENDING, change)
    else:
        verdict = Verdict(State.GRAFTED, awaits_read_back=not graft.is_read_back)
    verdict = with_scores(verdict, graft, (spec.tuned_suite or spec.suite) if spec else None)
    return TunedModel(
        **vars(_with_objections(verdict, tuning, checkpoints)),
        record=record_of(root, TUNED, marks),
        folder=root / TUNED,
        facts=graft,
        tuning=tuning if is_the_winner else None,
    )


def scan_models(root: Path, spec: GraftSpec | None) -> list[Model]:
    """Returns the run's checkpoints, oldest first, and then its tuned model."""
    checkpoints = scan(root, spec)
    tuned = scan_tuned(root, checkpoints, spec)
    return [*checkpoints, tuned] if tuned else [*checkpoints]


def relink_best(root: Path, spec: GraftSpec | None) -> None:
    """Points ROOT/best at the model that is the best now."""
    link_best(root, best_of(scores_by_name(scan_models(root, spec))))


def chosen_model(models: Sequence[Model]) -> Model | None:
    """Returns the best model or, if none is good enough, the newest graft that has not been judged yet.

    Returns None if a tuned model was judged and is of no use, because its search has tried the newest graft too.
    """
    if best := best_of(scores_by_name(models)):
        return next(model for model in models if model.name == best)
    if any(model.name == TUNED and model.scores for model in models):
        return None
    unjudged = [model for model in models if model.has_graft and not model.scores]
    in_order = [model for model in unjudged if model.step is not None] or unjudged
    return in_order[-1] if in_order else None


def with_weights(models: Sequence[Model]) -> list[CheckpointModel]:
    """Returns the checkpoints whose weights can be read, newest first.

    Those with no step count only if all have none.
    """
    readable = [model for model in reversed(checkpoints_among(models)) if model.weights_key]
    return [model for model in readable if model.step is not None] or readable


def _with_objections(verdict: Verdict, tuning: Tuning, checkpoints: Sequence[CheckpointModel]) -> Verdict:
    """Returns the tuned model's state, marked as failing the quality gate if it learned or chats too little.

    A tuned model that only ranks below a good plain graft has not failed.
    """
    if verdict.scores is None:
        return verdict
    scores = verdict.scores.model_copy(update={"criteria": tuning.final_criteria})
    if scores.gate_failures:
        return replace(verdict, scores=scores)
    places = ranking_of(scores_by_name(checkpoints) | {TUNED: scores})
    in_the_run = next(place.objections for place in places if place.name == TUNED) if places[0].objections else []
    scores.gate_failures = tuning.objections or in_the_run
    return replace(verdict, scores=scores, detail="; ".join(scores.gate_failures))


def _changed_checkpoint(tuning: Tuning, checkpoints: Sequence[CheckpointModel]) -> str | None:
    """Returns how the run's checkpoints have changed since the tuning search, or None.

    Cleaning up or pruning a checkpoint does not count as a change.
    """
    for place, model in enumerate(with_weights(checkpoints)):
        if model.name not in tuning.considered and not place:
            return f"{model.name} came after its search"
        if tuning.considered.get(model.name, model.weights_key) != model.weights_key:
            return f"{model.name} has changed since its search"
    return None


def _changed_input(manifest: Manifest, spec: GraftSpec | None) -> str | None:
    """Returns how today's inputs or settings differ from those that the tuned model was made with, or None.

    The two scales are not compared, because the tuning search chose them.
    """
    if spec is None:
        return None
    made = manifest.options
    wanted = replace(spec.options, scale=made.scale, domain_scale=made.domain_scale, search=None)
    inputs = {role: record for role, record in manifest.inputs.items() if kind_of(role) != "checkpoint"}
    difference = replace(spec, options=wanted).difference(replace(manifest, inputs=inputs))
    return difference and difference.replace("its graft", "it")


def _stored(root: Path) -> GraftSpec | None:
    """Returns the graft's inputs and settings that are stored in ROOT, or None if there are none.

    Damaged settings also give None: the command that needs them reports the damage.
    """
    with suppress(InputError, ValueError):
        settings = read_merge_settings(root) or read_run_settings(root)
        model = ModelSettings.model_validate(settings.get("model"))
        return GraftSpec.offline(model, GraftSettings.model_validate(settings.get("graft"))) if model.grafts else None
    return None

"""ROOT/tuned as one more graft of the run, to be verified, scored and published; and which model is the run's best."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from regraft.checkpoints.layouts.plain import PlainCheckpoint
from regraft.core.errors import InputError
from regraft.graft.manifest import MANIFEST, Manifest
from regraft.graft.options import kind_of
from regraft.graft.settings import GraftSettings, ModelSettings
from regraft.run.classify import State, Verdict, with_scores
from regraft.run.facts import Facts, read_graft
from regraft.run.markers import Markers
from regraft.run.run_file import read_merge_settings, read_run_settings
from regraft.run.scan import CheckpointStatus, scan, scores_by_name
from regraft.run.scores import TUNED, best_of, content_key, link_best, ranking_of, read_scores
from regraft.run.spec import GraftSpec
from regraft.run.tuning import Tuning, read_tuning


@dataclass(frozen=True, kw_only=True)
class TunedStatus(CheckpointStatus):
    """Grafted while it is the winner for today's inputs, and pending once it is not."""

    tuning: Tuning | None  # The search that it won.

    @property
    def graft(self) -> Path:
        return self.checkpoint.path

    @property
    def label(self) -> str:
        return "outdated" if self.state is State.PENDING else super().label

    @property
    def sources(self) -> tuple[str, ...]:
        return self.tuning.trials[self.tuning.winner].mix.checkpoints if self.tuning else ()


def scan_tuned(root: Path, statuses: Sequence[CheckpointStatus], spec: GraftSpec | None) -> TunedStatus | None:
    """With no `spec`, today's inputs are those that ROOT remembers."""
    if not (root / TUNED / MANIFEST).is_file() or (tuning := read_tuning(root)) is None:
        return None
    facts = Facts(
        "", graft=(graft := read_graft(root / TUNED, TUNED, Markers(root, TUNED))), scores=read_scores(root, TUNED)
    )
    is_the_winner = graft.manifest is not None and content_key(graft.manifest) == tuning.model
    if graft.refusal:
        verdict = Verdict(State.REFUSED, graft.refusal)
    elif graft.flaw or not (graft.manifest and is_the_winner):
        verdict = Verdict(State.PENDING, graft.flaw or "it is not what the last search wrote")
    elif change := _changed_checkpoint(tuning, statuses) or _changed_input(graft.manifest, spec or _remembered(root)):
        verdict = Verdict(State.PENDING, change)
    else:
        verdict = Verdict(State.GRAFTED, awaits_read_back=not graft.is_read_back)
    verdict = with_scores(verdict, facts, (spec.tuned_suite or spec.suite) if spec else None)
    verdict = _held_to_its_search(verdict, tuning, statuses)
    folder = PlainCheckpoint(root / TUNED, None)
    return TunedStatus(**vars(verdict), checkpoint=folder, facts=facts, tuning=tuning if is_the_winner else None)


def with_tuned(root: Path, statuses: Sequence[CheckpointStatus], spec: GraftSpec | None) -> list[CheckpointStatus]:
    tuned = scan_tuned(root, statuses, spec)
    return [*statuses, tuned] if tuned else [*statuses]


def scan_models(root: Path, spec: GraftSpec | None) -> list[CheckpointStatus]:
    """The checkpoints, oldest first, and then the tuned model."""
    return with_tuned(root, scan(root, spec), spec)


def relink_best(root: Path, spec: GraftSpec | None) -> None:
    link_best(root, best_of(scores_by_name(scan_models(root, spec))))


def chosen_model(models: Sequence[CheckpointStatus]) -> CheckpointStatus | None:
    """Returns the best model, or else the newest graft that has no verdict yet.

    A search whose winner is of no use has tried the newest graft too, so then there is none.
    """
    if best := best_of(scores_by_name(models)):
        return next(each for each in models if each.name == best)
    if any(each.name == TUNED and each.scores for each in models):
        return None
    unjudged = [each for each in models if each.state in (State.GRAFTED, State.FINAL) and not each.scores]
    in_order = [each for each in unjudged if each.checkpoint.step is not None] or unjudged
    return in_order[-1] if in_order else None


def with_weights(statuses: Sequence[CheckpointStatus]) -> list[CheckpointStatus]:
    """The checkpoints that a search can use, newest first. One with no step only if none has one."""
    readable = [each for each in reversed(statuses) if each.weights_key and each.name != TUNED]
    return [each for each in readable if each.checkpoint.step is not None] or readable


def _held_to_its_search(verdict: Verdict, tuning: Tuning, statuses: Sequence[CheckpointStatus]) -> Verdict:
    """A winner that has not both learned and kept its chat counts as having failed the gate.

    One that only loses to a graft that is good on both counts does not.
    """
    if verdict.scores is None:
        return verdict
    scores = verdict.scores.model_copy(update={"criteria": tuning.final_criteria})
    if scores.gate_failures:
        return replace(verdict, scores=scores)
    places = ranking_of(scores_by_name(statuses) | {TUNED: scores})
    in_the_run = next(place.objections for place in places if place.name == TUNED) if places[0].objections else []
    scores.gate_failures = tuning.objections or in_the_run
    return replace(verdict, scores=scores, detail="; ".join(scores.gate_failures))


def _changed_checkpoint(tuning: Tuning, statuses: Sequence[CheckpointStatus]) -> str | None:
    """That one has been cleaned up or pruned since is no change."""
    for place, status in enumerate(with_weights(statuses)):
        if status.name not in tuning.considered and not place:
            return f"{status.name} came after its search"
        if tuning.considered.get(status.name, status.weights_key) != status.weights_key:
            return f"{status.name} has changed since its search"
    return None


def _changed_input(manifest: Manifest, spec: GraftSpec | None) -> str | None:
    if spec is None:
        return None
    made = manifest.options
    wanted = replace(spec.options, scale=made.scale, domain_scale=made.domain_scale, search=None)
    inputs = {role: record for role, record in manifest.inputs.items() if kind_of(role) != "checkpoint"}
    difference = replace(spec, options=wanted).difference(replace(manifest, inputs=inputs))
    return difference and difference.replace("its graft", "it")


def _remembered(root: Path) -> GraftSpec | None:
    with suppress(InputError, ValueError):  # The command that needs them says what is wrong with them.
        settings = read_merge_settings(root) or read_run_settings(root)
        model = ModelSettings.model_validate(settings.get("model"))
        return GraftSpec.offline(model, GraftSettings.model_validate(settings.get("graft"))) if model.grafts else None
    return None

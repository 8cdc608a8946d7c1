"""Works out what a clean-up would do now, from the facts, the stages' holds and the policy. Deletes nothing."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from regraft.checkpoints.layouts.places import bytes_of_run
from regraft.graft.manifest import InputRecord
from regraft.graft.undo.inputs import bytes_to_copy, inputs_of_undo, without_a_copy
from regraft.run.keeping import Run, Stages
from regraft.run.model import CheckpointModel, scores_by_name
from regraft.run.ranking import higher_is_better
from regraft.run.retention.candidates import candidates_of
from regraft.run.retention.facts import CleanupFacts, read_cleanup_facts
from regraft.run.retention.policy import Decision, plan_cleanup
from regraft.run.retention.settings import RetentionSettings
from regraft.run.scores import ranked_by
from regraft.run.spec import GraftSpec


@dataclass(frozen=True)
class CleanupPlan:
    items: list[tuple[CheckpointModel, Decision]]
    facts: CleanupFacts
    run: Run

    @property
    def deletions(self) -> list[tuple[CheckpointModel, Decision]]:
        return [
            (model, decision) for model, decision in self.items if decision.deletes_source or decision.deletes_graft
        ]

    @property
    def freed(self) -> int:
        return sum(decision.freed for _, decision in self.items)

    @cached_property
    def input_bytes(self) -> int:
        """The size of the copies of local inputs that the new undo records would need."""
        needed: set[InputRecord] = set()
        for model, decision in self.deletions:
            is_recorded = decision.candidate.undo_needs and decision.deletes_source and not decision.deletes_graft
            if model.manifest and is_recorded and not self.facts.own[model.name].is_adapter:
                inputs = inputs_of_undo(model.manifest.inputs, model.manifest.options)
                needed |= {*without_a_copy(inputs, self.facts.input_copies).values()}
        return bytes_to_copy(needed)

    @property
    def last_good(self) -> CheckpointModel | None:
        return next((model for model, _ in self.items if model.name == self.facts.last_good), None)

    @property
    def newest_sound(self) -> CheckpointModel | None:
        """The checkpoint that must stay so that older ones may be deleted: usually the one to resume from."""
        return next((model for model, _ in self.items if model.name == self.facts.newest_sound), None)


def plan_for(
    root: Path,
    models: list[CheckpointModel],
    spec: GraftSpec | None,
    settings: RetentionSettings,
    stages: Stages,
    spared: Collection[str] = (),
) -> CleanupPlan:
    """Plans the clean-up of a run. `spared` names checkpoints that the caller wants kept."""
    all_scores = scores_by_name(models)
    metric = settings.metric or ranked_by(all_scores) or ("instructions" if all_scores else "eval_loss")
    if settings.metric or settings.higher_is_better is not None or not all_scores:  # Else `best` is as for ROOT/best.
        higher = higher_is_better(metric) if settings.higher_is_better is None else settings.higher_is_better
        settings = settings.model_copy(update={"metric": metric, "higher_is_better": higher})
    facts = read_cleanup_facts(root, models, spec, metric)
    grafts_nothing = spec is None and not any(model.graft_facts.exists for model in models)
    run = Run(root, [*models, facts.tuned] if facts.tuned else models)
    holds = stages.holds(run, settings) | dict.fromkeys(spared, "the loop keeps it")
    candidates = candidates_of(models, facts, settings, grafts_nothing, holds)
    decisions = plan_cleanup(candidates, settings, bytes_of_run(root) if settings.disk_budget else 0)
    return CleanupPlan(list(zip(models, decisions, strict=True)), facts, run)

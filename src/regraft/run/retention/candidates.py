"""Describes each checkpoint for the retention policy, with the reasons for which no policy may delete it."""

import math
from collections.abc import Mapping

from regraft.graft.undo.size import correction_bytes
from regraft.run.classify import State
from regraft.run.model import CheckpointModel, scores_by_name
from regraft.run.ranking import higher_is_better
from regraft.run.retention.facts import CleanupFacts, OwnFiles
from regraft.run.retention.policy import Candidate
from regraft.run.retention.settings import RetentionSettings
from regraft.run.scores import TUNED, Scores, best_of, ranking_of

NOT_GRAFTED = "it has no graft that is done"


def candidates_of(
    models: list[CheckpointModel],
    facts: CleanupFacts,
    settings: RetentionSettings,
    grafts_nothing: bool,
    holds: Mapping[str, str],
) -> list[Candidate]:
    """Returns each checkpoint as the retention policy sees it.

    `holds` says, by checkpoint name, why a stage still needs it.
    """
    protected = protections(facts, holds)
    all_scores, candidates = scores_by_name([*models, facts.tuned] if facts.tuned else models), []
    best, places = best_of(all_scores), _places(all_scores)
    for model in models:
        own, graft, name = facts.own[model.name], model.graft_facts, model.name
        is_half_pruned = model.state is State.PRUNED and bool(model.facts.pruning)
        has_graft = is_half_pruned or model.has_graft
        link = "ROOT/best" if name == best else facts.linked_grafts.get(name)
        is_best_plain = places.get(name) == 1 and not model.failed_the_gate
        candidates.append(
            Candidate(
                name=name,
                ordinal=own.ordinal,
                source_bytes=sum(own.files.values()) if own.files else None,
                graft_bytes=graft.size if has_graft else None,
                score=_score(model, own, settings.metric) if settings.metric else places.get(name),
                protected=protected.get(name),
                held=(f"{facts.linked[name]} links to it" if name in facts.linked else None)
                or why_held(model, settings, grafts_nothing),
                graft_held=f"{link} names it" if link else "it is the best plain graft" if is_best_plain else None,
                graft_was_pruned=model.state is State.PRUNED and not model.remnants,
                source_half_gone=bool(model.remnants),
                graft_half_gone=is_half_pruned,
                undo_bytes=graft.undo_record.size if graft.undo_record else 0,
                undo_needs=_undo_needs(model, own, facts, settings),
            )
        )
    return candidates


def protections(facts: CleanupFacts, holds: Mapping[str, str]) -> dict[str, str]:
    """Returns why a checkpoint and its graft must both stay, by name. Of several reasons, the last one set is given."""
    reasons = dict.fromkeys(facts.inputs, "it is an input of other checkpoints")
    reasons |= {name: "it is behind a symlink" for name, own in facts.own.items() if own.is_behind_link}
    reasons |= holds
    if facts.tuned and TUNED in holds:
        reasons |= dict.fromkeys(facts.tuned.sources, f"ROOT/{TUNED} is made from it, and is held: {holds[TUNED]}")
    if facts.newest_sound is None:
        return dict.fromkeys(facts.own, "the run has no complete checkpoint with finite weights")
    names, written = list(facts.own), facts.own[facts.newest_sound].written_ns
    sound = "the resume checkpoint" if facts.resume else "the newest sound checkpoint"
    reasons |= {name: f"it was written after {sound}" for name in names if facts.own[name].written_ns > written}
    reasons |= dict.fromkeys(names[names.index(facts.newest_sound) :], f"newer than {sound}")
    reasons |= {name: "its name has no step" for name in names if facts.own[name].step is None}
    reasons |= dict.fromkeys(facts.trainers_best, "the trainer's best, which it may still load")
    reasons |= {facts.last_good: "the last good checkpoint"} if facts.last_good else {}
    reasons |= {facts.newest: "the newest complete checkpoint"} if facts.newest else {}
    return reasons | ({facts.newest_sound: sound} if facts.newest_sound != facts.newest or facts.resume else {})


def why_held(model: CheckpointModel, settings: RetentionSettings, grafts_nothing: bool) -> str | None:
    """Returns why a checkpoint's own files must stay, whatever the policy."""
    if model.remnants or model.state is State.PRUNED:
        return None
    if model.state is State.GRAFTED and model.manifest:
        report = model.manifest.report
        if model.manifest.kind == "export" and not settings.allow_exported:
            return "it is only exported; retention.allow_exported allows deleting it"
        if (report.partial or report.doubtful_lineage) and not settings.allow_lossy:
            flaw = "is partial" if report.partial else "was warned of its lineage"
            return f"its graft {flaw}; retention.allow_lossy allows deleting it"
        return None
    if model.state is State.PENDING and grafts_nothing:
        return None if settings.prune_ungrafted else "it has no graft; retention.prune_ungrafted allows deleting it"
    return {
        State.PENDING: NOT_GRAFTED,
        State.FAILED: "its graft failed",
        State.LEGACY: "a graft without a manifest justifies no deletion",
        State.FINAL: "no deletion has listed what is left of its files",
        State.REFUSED: "a later release wrote its graft",
        State.UNREADABLE: "it cannot be read",
    }.get(model.state, "it is not whole, so its graft cannot be checked against it")


def _undo_needs(model: CheckpointModel, own: OwnFiles, facts: CleanupFacts, settings: RetentionSettings) -> int:
    """Estimates the size of the undo record that deleting the checkpoint's own files would add."""
    if (
        settings.undo == "none"
        or model.state is not State.GRAFTED
        or own.keeps_weights
        or model.graft_facts.undo_record
    ):
        return 0
    corrections = 0 if own.is_adapter else correction_bytes(facts.value_count, facts.fp32_share, settings.undo)
    return own.small_bytes + corrections


def _places(all_scores: Mapping[str, Scores]) -> dict[str, int]:
    """Returns the rank of each checkpoint's graft, with 1 for the best.

    Grafts that failed the quality gate come last.
    """
    plain = {name: scores for name, scores in all_scores.items() if name != TUNED}
    # Grafts that were scored on other tests than the tuned model are ranked among themselves.
    ranked = dict.fromkeys(place.name for place in (*ranking_of(all_scores), *ranking_of(plain)) if place.name in plain)
    in_order = sorted(ranked, key=lambda name: bool(plain[name].gate_failures))
    return {name: place for place, name in enumerate(in_order, 1)}


def _score(model: CheckpointModel, own: OwnFiles, metric: str) -> float | None:
    if model.scores and metric in model.scores.metrics:
        worst = -math.inf if higher_is_better(metric) else math.inf
        return worst if model.scores.gate_failures else model.scores.metrics[metric].value
    return own.logged_score

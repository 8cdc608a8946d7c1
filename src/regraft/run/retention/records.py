"""Turns the facts into the records that the policies decide on. The invariants are applied here. Reads nothing."""

import math
from collections.abc import Collection, Mapping

from regraft.graft.undo.size import correction_bytes
from regraft.run.classify import State
from regraft.run.ranking import higher_is_better
from regraft.run.retention.policy import Record
from regraft.run.retention.settings import RetentionSettings
from regraft.run.retention.surroundings import Own, Surroundings
from regraft.run.scan import CheckpointStatus, scores_by_name
from regraft.run.scores import TUNED, Scores, best_of, ranking_of

NOT_GRAFTED = "it has no graft that is done"


def records_of(
    statuses: list[CheckpointStatus],
    around: Surroundings,
    settings: RetentionSettings,
    grafts_nothing: bool,
    spared: Collection[str],
) -> list[Record]:
    protected = protections(around, settings) | dict.fromkeys(spared, "the loop keeps it")
    all_scores, records = scores_by_name([*statuses, around.tuned] if around.tuned else statuses), []
    best, places = best_of(all_scores), _places(all_scores)
    for status in statuses:
        own, graft, name = around.own[status.name], status.facts.graft, status.name
        is_half_pruned = status.state is State.PRUNED and bool(status.facts.pruning)
        has_graft = is_half_pruned or status.state in (State.GRAFTED, State.FINAL)
        link = "ROOT/best" if name == best else around.linked_grafts.get(name)
        is_best_plain = places.get(name) == 1 and status.label != "gated"
        records.append(
            Record(
                name=name,
                ordinal=own.ordinal,
                source_bytes=sum(own.files.values()) if own.files else None,
                graft_bytes=graft.size if has_graft else None,
                score=_score(status, own, settings.metric) if settings.metric else places.get(name),
                protected=protected.get(name) or _before_the_gate(status, settings),
                held=(f"{around.linked[name]} links to it" if name in around.linked else None)
                or why_held(status, settings, grafts_nothing),
                graft_held=f"{link} names it" if link else "it is the best plain graft" if is_best_plain else None,
                graft_was_pruned=status.state is State.PRUNED and not status.remnants,
                source_half_gone=bool(status.remnants),
                graft_half_gone=is_half_pruned,
                undo_bytes=graft.record.size if graft.record else 0,
                undo_needs=_undo_needs(status, own, around, settings),
            )
        )
    return records


def protections(around: Surroundings, settings: RetentionSettings) -> dict[str, str]:
    """Why a checkpoint and its graft must both stay. Of several reasons, the last one set is given."""
    reasons = dict.fromkeys(around.inputs, "it is an input of other checkpoints")
    reasons |= {name: "it is behind a symlink" for name, own in around.own.items() if own.is_behind_link}
    if not settings.allow_unpublished:
        fix = "retention.allow_unpublished allows deleting it"
        reasons |= dict.fromkeys(around.ahead_of_backup, f"it is newer than the backup; {fix}")
        reasons |= dict.fromkeys(around.unpublished, f"its graft is not published yet; {fix}")
        if around.tuned and TUNED in around.unpublished:
            reasons |= dict.fromkeys(
                around.tuned.sources, f"ROOT/{TUNED} is made from it, and not published yet; {fix}"
            )
    if not settings.allow_gated:
        sources = around.tuned.sources if around.tuned and TUNED in around.unexported else ()
        reasons |= dict.fromkeys(
            (*around.unexported, *sources), "an export is still to come; retention.allow_gated allows deleting it"
        )
    if around.tuned and (gated := _before_the_gate(around.tuned, settings, f"ROOT/{TUNED} is made from it, and")):
        reasons |= dict.fromkeys(around.tuned.sources, gated)
    if around.successor is None:
        return dict.fromkeys(around.own, "the run has no complete checkpoint with finite weights")
    names, written = list(around.own), around.own[around.successor].written_ns
    successor = "the resume checkpoint" if around.resume else "the newest sound checkpoint"
    reasons |= {name: f"it was written after {successor}" for name in names if around.own[name].written_ns > written}
    reasons |= dict.fromkeys(names[names.index(around.successor) :], f"newer than {successor}")
    reasons |= {name: "its name has no step" for name in names if around.own[name].step is None}
    reasons |= dict.fromkeys(around.trainers_best, "the trainer's best, which it may still load")
    reasons |= {around.last_good: "the last good checkpoint"} if around.last_good else {}
    reasons |= {around.newest: "the newest complete checkpoint"} if around.newest else {}
    return reasons | ({around.successor: successor} if around.successor != around.newest or around.resume else {})


def why_held(status: CheckpointStatus, settings: RetentionSettings, grafts_nothing: bool) -> str | None:
    """Why the source must stay, whatever the policy."""
    if status.remnants or status.state is State.PRUNED:
        return None
    if status.state is State.GRAFTED and status.manifest:
        report = status.manifest.report
        if status.manifest.kind == "export" and not settings.allow_exported:
            return "it is only exported; retention.allow_exported allows deleting it"
        if (report.partial or report.doubtful_lineage) and not settings.allow_lossy:
            flaw = "is partial" if report.partial else "was warned of its lineage"
            return f"its graft {flaw}; retention.allow_lossy allows deleting it"
        return None
    if status.state is State.PENDING and grafts_nothing:
        return None if settings.prune_ungrafted else "it has no graft; retention.prune_ungrafted allows deleting it"
    return {
        State.PENDING: NOT_GRAFTED,
        State.FAILED: "its graft failed",
        State.LEGACY: "a graft without a manifest justifies no deletion",
        State.FINAL: "no deletion has listed what is left of its files",
        State.REFUSED: "a later release wrote its graft",
        State.UNREADABLE: "it cannot be read",
    }.get(status.state, "it is not whole, so its graft cannot be checked against it")


def _undo_needs(status: CheckpointStatus, own: Own, around: Surroundings, settings: RetentionSettings) -> int:
    """An estimate of the record that deleting the source would add."""
    if settings.undo == "none" or status.state is not State.GRAFTED or own.keeps_weights or status.facts.graft.record:
        return 0
    corrections = 0 if own.is_adapter else correction_bytes(around.value_count, around.fp32_share, settings.undo)
    return own.small_bytes + corrections


def _places(all_scores: Mapping[str, Scores]) -> dict[str, int]:
    """Returns the place of each checkpoint's graft, from 1. Those that failed the gate come last."""
    plain = {name: scores for name, scores in all_scores.items() if name != TUNED}
    # Grafts that were scored on other tests than the tuned model are ranked among themselves.
    ranked = dict.fromkeys(each.name for each in (*ranking_of(all_scores), *ranking_of(plain)) if each.name in plain)
    in_order = sorted(ranked, key=lambda name: bool(plain[name].gate_failures))
    return {name: place for place, name in enumerate(in_order, 1)}


def _score(status: CheckpointStatus, own: Own, metric: str) -> float | None:
    if status.scores and metric in status.scores.metrics:
        worst = -math.inf if higher_is_better(metric) else math.inf
        return worst if status.scores.gate_failures else status.scores.metrics[metric].value
    return own.logged_score


def _before_the_gate(status: CheckpointStatus, settings: RetentionSettings, subject: str = "its graft") -> str | None:
    if settings.allow_gated or not (status.awaits_scores or (status.scores and status.scores.gate_failures)):
        return None
    verdict = "awaits" if status.awaits_scores else "failed"
    return f"{subject} {verdict} the gate; retention.allow_gated allows deleting it"

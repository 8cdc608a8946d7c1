"""Turns what is under ROOT into the records that the policies decide on. The invariants are applied here."""

import math
import stat
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from regraft.checkpoints.checkpoint import Checkpoint
from regraft.checkpoints.discovery import natural_order, newest_complete, resume_point
from regraft.retention.policy import Decision, Record, plan_cleanup
from regraft.retention.settings import RetentionSettings
from regraft.root.journal import Journal
from regraft.root.scores import best_of, higher_is_better
from regraft.root.survey import Entry, State, cards_of
from regraft.root.uploads import Uploads
from regraft.root.wanted import Wanted
from regraft.storage import tree_bytes


@dataclass(frozen=True)
class CleanupPlan:
    items: list[tuple[Entry, Decision]]
    successors: list[Checkpoint]  # The resume point and the newest complete one: why the older ones may go.

    @property
    def deletions(self) -> list[tuple[Entry, Decision]]:
        return [
            (entry, decision) for entry, decision in self.items if decision.deletes_source or decision.deletes_graft
        ]

    @property
    def freed(self) -> int:
        return sum(decision.freed for _, decision in self.items)


def deletable_files(entry: Entry) -> dict[str, int]:
    """Each file that the layout names, with its share of the bytes. A symlink is the user's doing, and stays."""
    files = entry.checkpoint.own_files.items()
    return {name: found.st_size // max(found.st_nlink, 1) for name, found in files if stat.S_ISREG(found.st_mode)}


def plan_for(
    root: Path, entries: list[Entry], wanted: Wanted | None, settings: RetentionSettings, busy: Collection[str] = ()
) -> CleanupPlan:
    checkpoints = [entry.checkpoint for entry in entries]
    newest, resume = newest_complete(checkpoints), resume_point(checkpoints)
    protected = _protected(checkpoints, newest, resume) | dict.fromkeys(busy, "it is being worked on")
    journal = Journal(root)
    if not settings.allow_unpublished:
        protected = _before_uploads(Uploads(root, journal), entries, resume) | protected
    known = sorted({*journal.names("cleaned"), *(entry.name for entry in entries)}, key=natural_order)
    ordinals = {name: ordinal for ordinal, name in enumerate(known, 1)}
    cards = cards_of(entries)
    metric = settings.metric or next((card.ranked_by for card in reversed(cards.values())), "eval_loss")
    higher = higher_is_better(metric) if settings.higher_is_better is None else settings.higher_is_better
    settings = settings.model_copy(update={"metric": metric, "higher_is_better": higher})
    scores, best = newest.scores(metric) if newest else {}, best_of(cards)
    manifests = [entry.manifest for entry in entries if entry.manifest]
    donors = [
        found for each in (*manifests, wanted) if each for role, found in each.inputs.items() if role != "checkpoint"
    ]
    in_use = {Path(location).resolve() for location in {donor.location for donor in donors}}
    in_use |= {(each.path / name).resolve().parent for each in (newest, resume) if each for name in each.own_files}
    grafts_nothing = wanted is None and not any(entry.graft.exists() for entry in entries)
    records = []
    for entry in entries:
        files = deletable_files(entry)
        pruned = entry.state is State.PRUNED
        # A graft that is still there after it was pruned is what an interrupted deletion left.
        has_graft = entry.manifest is not None and (pruned or entry.state in (State.GRAFTED, State.FINAL))
        records.append(
            Record(
                name=entry.name,
                ordinal=entry.checkpoint.ordinal or ordinals[entry.name],
                source_bytes=sum(files.values()) if files else None,
                graft_bytes=entry.manifest.size if entry.manifest and has_graft else None,
                score=_score(entry, metric, scores),
                protected=protected.get(entry.name) or _untouchable(entry, in_use) or _before_the_gate(entry, settings),
                held=_held(entry, settings, grafts_nothing),
                graft_held="ROOT/best names it" if entry.name == best else None,
                graft_was_pruned=pruned and not entry.has_remnants,
                source_half_gone=entry.has_remnants,
                graft_half_gone=pruned and has_graft,
            )
        )
    decisions = plan_cleanup(records, settings, tree_bytes(root) if settings.disk_budget else 0)
    return CleanupPlan(list(zip(entries, decisions, strict=True)), [each for each in (resume, newest) if each])


def _score(entry: Entry, metric: str, trainers_log: dict[int, float]) -> float | None:
    if entry.card and metric in entry.card.metrics:
        worst = -math.inf if higher_is_better(metric) else math.inf
        return worst if entry.card.gate_failures else entry.card.metrics[metric].value
    return trainers_log.get(entry.checkpoint.step or -1, entry.checkpoint.own_score(metric))


def _before_the_gate(entry: Entry, settings: RetentionSettings) -> str | None:
    if settings.allow_gated or not (entry.awaits_scores or (entry.card and entry.card.gate_failures)):
        return None
    return f"its graft {'awaits' if entry.awaits_scores else 'failed'} the gate; retention.allow_gated lets it go"


def _before_uploads(uploads: Uploads, entries: list[Entry], resume: Checkpoint | None) -> dict[str, str]:
    ahead = uploads.ahead_of_backup([entry.checkpoint for entry in entries], resume)
    reasons = {each.name: "it is newer than the backup" for each in ahead}
    reasons |= {each.name: "its graft is not published yet" for each in uploads.unpublished(entries)}
    return {name: f"{reason}; retention.allow_unpublished lets it go" for name, reason in reasons.items()}


def _protected(checkpoints: list[Checkpoint], newest: Checkpoint | None, resume: Checkpoint | None) -> dict[str, str]:
    oldest_needed = resume or newest
    if oldest_needed is None or newest is None:
        return {each.name: "the run has no complete checkpoint" for each in checkpoints}
    reason = f"newer than the {'resume' if resume else 'newest complete'} checkpoint"
    protected = {each.name: reason for each in checkpoints[checkpoints.index(oldest_needed) :]}
    protected |= {each.name: "its name has no step" for each in checkpoints if each.step is None}
    if newest.needed_by_trainer:
        protected[newest.needed_by_trainer] = "the trainer's best so far, which it may load again"
    protected[newest.name] = "the newest complete checkpoint"
    if resume:
        protected[resume.name] = "the resume checkpoint"
    return protected


def _untouchable(entry: Entry, in_use: set[Path]) -> str | None:
    if entry.checkpoint.path.is_symlink() or entry.graft.is_symlink():
        return "it is behind a symlink"
    folder = entry.checkpoint.path.resolve()
    return "it is an input of other checkpoints" if {folder, folder / entry.graft.name} & in_use else None


def _held(entry: Entry, settings: RetentionSettings, grafts_nothing: bool) -> str | None:
    if entry.has_remnants or entry.state is State.PRUNED:
        return None
    if entry.state is State.GRAFTED and entry.manifest:
        report = entry.manifest.report
        if entry.manifest.kind == "export" and not settings.allow_exported:
            return "it is only exported; retention.allow_exported lets it go"
        if (report.partial or report.doubtful_lineage) and not settings.allow_lossy:
            flaw = "is partial" if report.partial else "was warned of its lineage"
            return f"its graft {flaw}; retention.allow_lossy lets it go"
        return None
    if entry.state is State.PENDING and grafts_nothing:
        return None if settings.prune_ungrafted else "it has no graft; retention.prune_ungrafted lets it go"
    return {
        State.PENDING: "it has no graft that is done",
        State.FAILED: "its graft failed",
        State.LEGACY: "a graft without a manifest justifies no deletion",
    }.get(entry.state, "it is not whole, so its graft cannot be checked against it")

"""Decides what is deleted, and why the rest stays. Reads nothing and deletes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from regraft.run.retention.settings import Keep, RetentionSettings

_NEEDS_CONSENT = "it is the last copy; retention.prune_final_grafts allows deleting it"


@dataclass(frozen=True)
class Candidate:
    """A checkpoint, as the policies see it. Its `source` is the trainer's own files."""

    name: str
    ordinal: int  # 1 for the run's first checkpoint, whether or not that is still there.
    source_bytes: int | None  # None if there is no source.
    graft_bytes: int | None  # None if there is no graft of ours that is done.
    score: float | None = None  # Its `retention.metric` or, with none, its place in the run's ranking.
    protected: str | None = None  # Why the source and the graft must both stay, whatever the policy.
    held: str | None = None  # Why the source must stay, whatever the policy.
    graft_held: str | None = None  # Why the graft must stay, whatever the policy.
    graft_was_pruned: bool = False
    source_half_gone: bool = False  # An interrupted deletion is finished, whatever the policy is now.
    graft_half_gone: bool = False
    undo_bytes: int = 0  # Its undo record, which goes with its graft.
    undo_needs: int = 0  # The size of the undo record that deleting the source would add.


@dataclass(frozen=True)
class Decision:
    """What clean-up does with one checkpoint's own files and with its graft.

    Each field gives the reason why that part stays, or is None if the part is deleted or is not there.
    """

    candidate: Candidate
    source_stays: str | None
    graft_stays: str | None

    @property
    def deletes_source(self) -> bool:
        return self.candidate.source_bytes is not None and self.source_stays is None

    @property
    def deletes_graft(self) -> bool:
        return self.candidate.graft_bytes is not None and self.graft_stays is None

    @property
    def freed(self) -> int:
        candidate = self.candidate
        source = (candidate.source_bytes or 0) if self.deletes_source else 0
        if self.deletes_graft:
            return source + (candidate.graft_bytes or 0) + candidate.undo_bytes
        return max(source - candidate.undo_needs, 0)


def keep_latest(candidates: Sequence[Candidate], count: int) -> dict[str, str]:
    return dict.fromkeys(_of_the_first(count, candidates[::-1]), f"among the latest {count}")


def _of_the_first(count: int, candidates: Sequence[Candidate]) -> list[str]:
    """Returns the names of the first `count` saves. Several folders of one save count as one."""
    ordinals = list(dict.fromkeys(candidate.ordinal for candidate in candidates))[:count]
    return [candidate.name for candidate in candidates if candidate.ordinal in ordinals]


def keep_every(candidates: Sequence[Candidate], interval: int | None) -> dict[str, str]:
    return {
        candidate.name: f"one in every {interval}"
        for candidate in candidates
        if interval and not candidate.ordinal % interval
    }


def keep_best(candidates: Sequence[Candidate], count: int, settings: RetentionSettings) -> dict[str, str]:
    """Returns why each of the best `count` stays. A checkpoint with no score might be the best, so it stays too."""
    if not count:
        return {}
    scored = [candidate for candidate in candidates if candidate.score is not None]
    scored.sort(key=lambda candidate: candidate.score or 0.0, reverse=bool(settings.higher_is_better))
    lack, by = (f"{settings.metric} to rank", f" by {settings.metric}") if settings.metric else ("scores yet", "")
    unscored = {candidate.name: f"it has no {lack}" for candidate in candidates if candidate.score is None}
    return unscored | dict.fromkeys(_of_the_first(count, scored), f"among the best {count}{by}")


def _kept(candidates: Sequence[Candidate], keep: Keep, settings: RetentionSettings) -> dict[str, str]:
    return (
        keep_every(candidates, keep.every)
        | keep_best(candidates, keep.best, settings)
        | keep_latest(candidates, keep.latest)
    )


def plan_cleanup(candidates: Sequence[Candidate], settings: RetentionSettings, used_bytes: int = 0) -> list[Decision]:
    """Decides for each checkpoint whether its own files and its graft are deleted.

    `candidates` are oldest first, and `used_bytes` is the size of all that ROOT holds.
    """
    with_source = [
        candidate for candidate in candidates if candidate.source_bytes is not None and not candidate.source_half_gone
    ]
    with_graft = [
        candidate for candidate in candidates if candidate.graft_bytes is not None and not candidate.graft_half_gone
    ]
    sources = _kept(with_source, settings.checkpoints, settings)
    grafts = {candidate.name: "every graft is kept" for candidate in with_graft}
    if settings.grafts:
        grafts = _kept(with_graft, settings.grafts, settings)
    decisions = [
        _decide(candidate, sources.get(candidate.name), grafts.get(candidate.name), settings)
        for candidate in candidates
    ]
    if settings.disk_budget is None:
        return decisions
    excess = used_bytes - settings.disk_budget - sum(decision.freed for decision in decisions)
    # Training state first: it is several times the size of a graft.
    for grafts_too in (False, True) if settings.prune_final_grafts else (False,):
        for index, decision in enumerate(decisions):
            if excess > 0:
                decisions[index] = _decide(
                    decision.candidate, None, None if grafts_too else decision.graft_stays, settings
                )
                excess -= decisions[index].freed - decision.freed
    return decisions


def _decide(
    candidate: Candidate, source_kept: str | None, graft_kept: str | None, settings: RetentionSettings
) -> Decision:
    decision = Decision(
        candidate,
        (candidate.protected or candidate.held or source_kept) if candidate.source_bytes is not None else None,
        (candidate.protected or candidate.graft_held or graft_kept) if candidate.graft_bytes is not None else None,
    )
    if settings.prune_final_grafts:
        return decision
    if decision.deletes_graft and decision.source_stays is None and not candidate.graft_half_gone:
        return replace(decision, graft_stays=_NEEDS_CONSENT)
    if decision.deletes_source and candidate.graft_was_pruned:
        return replace(decision, source_stays=_NEEDS_CONSENT)
    return decision

"""Decides what goes and why the rest stays. Reads nothing and deletes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from regraft.run.retention.settings import Keep, RetentionSettings

_NEEDS_CONSENT = "it is the last copy; retention.prune_final_grafts allows deleting it"


@dataclass(frozen=True)
class Record:
    name: str
    ordinal: int  # 1 for the run's first checkpoint, whether or not that is still there.
    source_bytes: int | None  # None if there is no source.
    graft_bytes: int | None  # None if there is no graft of ours that is done.
    score: float | None = None  # Its `retention.metric` or, with none, its place in the run's ranking.
    protected: str | None = None  # Why both must stay, whatever the settings.
    held: str | None = None  # Why the source must stay, whatever the policy.
    graft_held: str | None = None
    graft_was_pruned: bool = False
    source_half_gone: bool = False  # An interrupted deletion is finished, whatever the policy is now.
    graft_half_gone: bool = False
    undo_bytes: int = 0  # Its undo record, which goes with its graft.
    undo_needs: int = 0  # The record that deleting the source would add.


@dataclass(frozen=True)
class Decision:
    """Each reason is None if that part goes, or is not there."""

    record: Record
    source_stays: str | None
    graft_stays: str | None

    @property
    def deletes_source(self) -> bool:
        return self.record.source_bytes is not None and self.source_stays is None

    @property
    def deletes_graft(self) -> bool:
        return self.record.graft_bytes is not None and self.graft_stays is None

    @property
    def freed(self) -> int:
        record = self.record
        source = (record.source_bytes or 0) if self.deletes_source else 0
        if self.deletes_graft:
            return source + (record.graft_bytes or 0) + record.undo_bytes
        return max(source - record.undo_needs, 0)


def keep_latest(records: Sequence[Record], count: int) -> dict[str, str]:
    return dict.fromkeys(_of_the_first(count, records[::-1]), f"among the latest {count}")


def _of_the_first(count: int, records: Sequence[Record]) -> list[str]:
    """The folders of one save count once."""
    ordinals = list(dict.fromkeys(record.ordinal for record in records))[:count]
    return [record.name for record in records if record.ordinal in ordinals]


def keep_every(records: Sequence[Record], interval: int | None) -> dict[str, str]:
    return {record.name: f"one in every {interval}" for record in records if interval and not record.ordinal % interval}


def keep_best(records: Sequence[Record], count: int, settings: RetentionSettings) -> dict[str, str]:
    """One that has no score might be the best, so it stays."""
    if not count:
        return {}
    scored = [record for record in records if record.score is not None]
    scored.sort(key=lambda record: record.score or 0.0, reverse=bool(settings.higher_is_better))
    lack, by = (f"{settings.metric} to rank", f" by {settings.metric}") if settings.metric else ("scores yet", "")
    unscored = {record.name: f"it has no {lack}" for record in records if record.score is None}
    return unscored | dict.fromkeys(_of_the_first(count, scored), f"among the best {count}{by}")


def _kept(records: Sequence[Record], keep: Keep, settings: RetentionSettings) -> dict[str, str]:
    return keep_every(records, keep.every) | keep_best(records, keep.best, settings) | keep_latest(records, keep.latest)


def plan_cleanup(records: Sequence[Record], settings: RetentionSettings, used_bytes: int = 0) -> list[Decision]:
    """`records` are oldest first. `used_bytes` is all that ROOT holds, for the budget."""
    with_source = [record for record in records if record.source_bytes is not None and not record.source_half_gone]
    with_graft = [record for record in records if record.graft_bytes is not None and not record.graft_half_gone]
    sources = _kept(with_source, settings.checkpoints, settings)
    grafts = {record.name: "every graft is kept" for record in with_graft}
    if settings.grafts:
        grafts = _kept(with_graft, settings.grafts, settings)
    decisions = [_decide(record, sources.get(record.name), grafts.get(record.name), settings) for record in records]
    if settings.disk_budget is None:
        return decisions
    excess = used_bytes - settings.disk_budget - sum(decision.freed for decision in decisions)
    # Training state first: it is several times the size of a graft.
    for grafts_too in (False, True) if settings.prune_final_grafts else (False,):
        for index, decision in enumerate(decisions):
            if excess > 0:
                decisions[index] = _decide(
                    decision.record, None, None if grafts_too else decision.graft_stays, settings
                )
                excess -= decisions[index].freed - decision.freed
    return decisions


def _decide(record: Record, source_wish: str | None, graft_wish: str | None, settings: RetentionSettings) -> Decision:
    decision = Decision(
        record,
        (record.protected or record.held or source_wish) if record.source_bytes is not None else None,
        (record.protected or record.graft_held or graft_wish) if record.graft_bytes is not None else None,
    )
    if settings.prune_final_grafts:
        return decision
    if decision.deletes_graft and decision.source_stays is None and not record.graft_half_gone:
        return replace(decision, graft_stays=_NEEDS_CONSENT)
    if decision.deletes_source and record.graft_was_pruned:
        return replace(decision, source_stays=_NEEDS_CONSENT)
    return decision

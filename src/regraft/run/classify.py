"""Works out a checkpoint's state from its facts, and from what grafts are to be made from today. Reads nothing."""

from dataclasses import dataclass, replace
from enum import StrEnum

from regraft.core.formatting import few
from regraft.core.keys import fits
from regraft.run.facts import Facts, GraftFacts
from regraft.run.scores import Scores, content_key
from regraft.run.spec import GraftSpec

GRAFT_MISSING = (
    "its graft is missing, and was the only copy of this cleaned-up checkpoint on the disk. Put the graft back, or a "
    "link to it, or fetch it with `regraft restore`. To give the checkpoint up, remove its folder and its undo record."
)


class State(StrEnum):
    INCOMPLETE = "incomplete"  # The trainer has not finished writing the checkpoint.
    PENDING = "pending"  # The checkpoint is complete, and still needs a graft.
    FAILED = "failed"  # Grafting met a permanent error with today's inputs.
    GRAFTED = "grafted"
    FINAL = "final"  # The graft is done, and the checkpoint's own files are cleaned up.
    LEGACY = "legacy"  # Only an output without a manifest is left.
    DAMAGED = "damaged"  # Neither the checkpoint nor its graft is whole.
    PRUNED = "pruned"  # Retention removed the graft, or a checkpoint that never had one.
    REFUSED = "refused"  # A later release wrote the graft or its undo record.
    UNREADABLE = "unreadable"  # Its folder cannot be read.


@dataclass(frozen=True)
class Verdict:
    """A model's state, such as pending or grafted, and what is still to be done with the model."""

    state: State
    detail: str = ""
    remnants: tuple[str, ...] = ()  # The checkpoint's files that an interrupted deletion has still to remove.
    outdated: str | None = None  # Why `--redo-final` would graft it again.
    awaits_read_back: bool = False
    scores: Scores | None = None  # The graft's scores, with the gate's verdict on it and on its variants.
    awaits_scores: bool = False


def classify(facts: Facts, spec: GraftSpec | None, *, has_later_step: bool = False) -> Verdict:
    """Returns a checkpoint's state. With no `spec`, a graft counts whatever inputs it was made with."""
    graft = facts.graft
    if facts.unreadable:
        return Verdict(State.UNREADABLE, facts.unreadable)
    if graft.refusal:
        return Verdict(State.REFUSED, graft.refusal)
    stale = spec.difference(graft.manifest) if graft.manifest and spec else None
    edited = f"{few(graft.edited)} in its graft was edited" if graft.edited else None
    was_cleaned = bool(graft.undo_record or (graft.made_from in facts.cleaned if graft.manifest else facts.cleaned))
    is_emptied = not facts.saved and bool(was_cleaned or facts.deleting)
    if facts.was_cleaned_in_place and not facts.pruned:
        verdict = Verdict(State.PENDING)
    elif facts.why_incomplete or is_emptied:
        verdict = _without_source(facts, stale or edited, edited, was_cleaned, has_later_step)
    else:
        verdict = _with_source(facts, spec, stale or edited)
    return with_scores(verdict, graft, spec.suite if spec else None)


def with_scores(verdict: Verdict, graft: GraftFacts, suite: str | None) -> Verdict:
    """Returns a model's state, `verdict`, with the graft's scores and its failures of the quality gate added.

    If the scores are missing or outdated, the result says that they are awaited. `suite` is the key of today's
    evaluation settings. If it is None, scores from any evaluation count.
    """
    scores = graft.scores
    if graft.manifest is None or verdict.state not in (State.GRAFTED, State.FINAL):
        return verdict
    is_judged = scores and scores.judged_with and (suite is None or fits(suite, scores.judged_with))
    if scores and is_judged and scores.model == content_key(graft.manifest):
        if graft.own_variants and (failures := graft.own_variants.gate_failures):
            scores = scores.model_copy(update={"gate_failures": [*scores.gate_failures, *failures]})
        return replace(verdict, scores=scores, detail="; ".join(filter(None, (*scores.gate_failures, verdict.detail))))
    return replace(verdict, awaits_scores=bool(scores or suite))


def _with_source(facts: Facts, spec: GraftSpec | None, outdated: str | None) -> Verdict:
    """Classifies a checkpoint whose own files are whole."""
    graft, current = facts.graft, facts.fingerprint
    is_whole = graft.manifest is not None and not graft.flaw
    if is_whole and graft.made_from == current and not outdated:
        return Verdict(State.GRAFTED, awaits_read_back=not graft.is_read_back)
    if current in facts.pruned and not is_whole:
        return Verdict(State.PRUNED, "its graft was pruned")
    is_exact = spec is not None and all(record.fingerprint for record in spec.inputs.values())
    failure = facts.failure
    if (
        failure
        and failure.key
        and failure.key.startswith(spec.key(current).spellings if spec and is_exact else current)
    ):
        return Verdict(State.FAILED, failure.message)
    if is_whole:
        return Verdict(State.PENDING, outdated or "it changed after its graft was made")
    return Verdict(State.PENDING, graft.flaw or ("its graft has no manifest" if graft.exists else ""))


def _without_source(
    facts: Facts, outdated: str | None, edited: str | None, was_cleaned: bool, has_later_step: bool
) -> Verdict:
    """Classifies a checkpoint whose own files are gone, or not whole."""
    graft = facts.graft
    # Beside files of a new save, what an old deletion listed may have become part of that save.
    remnants = () if facts.saved else facts.deleting
    is_pruned = graft.made_from in facts.pruned if graft.manifest else bool(facts.pruned)
    is_graft_gone = not graft.exists or (is_pruned and bool(graft.flaw))
    if not facts.saved and facts.had_graft and not is_pruned:
        return Verdict(State.DAMAGED, GRAFT_MISSING)
    if not facts.saved and is_graft_gone and (is_pruned or was_cleaned):
        return Verdict(State.PRUNED, remnants=remnants)
    if graft.flaw:
        cause = f"{graft.flaw} Its checkpoint is not whole either, so the graft cannot be made again from that."
        return Verdict(State.DAMAGED, cause, outdated=graft.flaw if graft.undo_record else None)
    if graft.manifest and not (was_cleaned and facts.has_newer_weights):
        detail = "; ".join(filter(None, (edited, graft.undo_flaw)))
        # A trainer's rotation can take the source before the graft is read back.
        return Verdict(State.FINAL, detail, remnants, outdated, not (was_cleaned or graft.is_read_back))
    if graft.exists and not graft.manifest:
        return Verdict(State.LEGACY, "its graft has no manifest, and its source is gone")
    # Beside a whole graft, these are the first files of a trainer that has started again.
    is_damaged = has_later_step and not graft.manifest
    return Verdict(State.DAMAGED if is_damaged else State.INCOMPLETE, facts.why_incomplete or "")

"""Sums up the data that the trainer will see, in figures and warnings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from regraft.core.formatting import counted
from regraft.core.keys import key_of
from regraft.data.files import Share
from regraft.data.overlap import PASSAGE_TOKENS, shared_passages
from regraft.data.rows import Packed
from regraft.data.selection import Selection
from regraft.data.settings import DataSettings
from regraft.data.store import Store
from regraft.data.templates import CALLS

_NOTABLE_OVERLAP = 0.05


@dataclass
class SourceSummary:
    """The figures for one source. `regraft data --json` prints them under these names."""

    path: str
    role: str  # train, synthetic, replay, validation or evaluation.
    tokens: int  # The tokens of all of the source's documents.
    documents: int | None = None
    files: list[str] = field(default_factory=list)
    tokens_an_epoch: int = 0  # What is left after holding out, removing copies and weighting.
    epochs: float | None = None  # How often the whole run passes over what is left of the source.
    passes_an_epoch: float = 1.0
    exact_duplicates: int = 0
    near_duplicates: int = 0
    overlapping: int = 0  # Documents with a copy in the validation or evaluation data.
    removed: int = 0
    held_out: int = 0
    truncated: int = 0
    truncated_tokens: int = 0
    shared_with_training: float | None = None  # For held-out text: the share of its passages that are trained on.


@dataclass
class Summary:
    """The figures for all of a run's sources, the files that are not read, and the warnings."""

    sources: list[SourceSummary]
    sequences: int
    validation_sequences: int
    skipped: dict[str, str] = field(default_factory=dict)  # Files that may have been meant as data, with the cause.
    passed_over: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    epochs: float | None = None
    converted: dict[str, Share] = field(default_factory=dict)  # How much of each converted file was kept.

    @property
    def tokens(self) -> int:
        return sum(source.tokens_an_epoch for source in self.sources)


def summarise(selection: Selection, settings: DataSettings, cache: Path) -> Summary:
    """Returns the summary of a selection. `epochs` is left for the caller, who knows the budget."""
    train, validation = selection.train, selection.validation
    summary = Summary(list(_training(selection)), len(train), len(validation) if validation else 0)
    held = {"validation": validation.parts if validation else (), "evaluation": selection.evaluation.parts}
    stores = [part.store for parts in (train.parts, *held.values()) for part in parts]
    for store in {id(store): store for store in stores}.values():
        summary.skipped |= store.ledger.skipped
        summary.converted |= store.ledger.shares
        summary.passed_over |= store.ledger.passed_over
        summary.warnings += [*store.ledger.notes, *_losses(store, settings.max_length)]
    # A file that one source skips may be read by another.
    for path in (path for store in stores for path in store.ledger.read):
        summary.skipped.pop(path, None)
        summary.passed_over.pop(path, None)
    summary.warnings += [*_duplicates(selection), *filter(None, [selection.held_out.note])]
    key = key_of([[store.folder.name for store in stores], settings.validation_fraction, settings.deduplicate])
    for role, part in ((role, part) for role, parts in held.items() for part in parts):
        share = shared_passages(part, train.parts, cache, key + role)
        summary.sources.append(_of_held_out(part, role, share))
        if share >= _NOTABLE_OVERLAP:
            summary.warnings.append(
                f"{part.store.source.path}: {share:.0%} of the {role} data's passages of {PASSAGE_TOKENS} tokens are "
                "also trained on, so its loss will look better than it is. Hold out text that occurs nowhere else."
            )
    summary.warnings = list(dict.fromkeys(summary.warnings))
    return summary


def _training(selection: Selection) -> Iterator[SourceSummary]:
    numbers, first = np.arange(len(selection.removed)), 0
    is_copy, is_near = (firsts != numbers for firsts in selection.groups)
    for part, role, tokens in zip(selection.train.parts, selection.roles, selection.train.token_counts, strict=True):
        store, own = part.store, slice(first, first := first + len(part.store.documents))
        yield SourceSummary(
            store.source.path,
            role,
            int(store.ends[-1]),
            len(store.documents),
            store.ledger.read,
            tokens_an_epoch=tokens,
            passes_an_epoch=tokens / max(part.token_count(), 1),
            exact_duplicates=int(is_copy[own].sum()),
            near_duplicates=int((is_near & ~is_copy)[own].sum()),
            overlapping=int(selection.overlaps[own].sum()),
            removed=int(selection.removed[own].sum()),
            held_out=int(selection.held_out.documents[own].sum()),
            truncated=store.losses.truncated,
            truncated_tokens=store.losses.truncated_tokens,
        )


def _of_held_out(part: Packed, role: str, share: float) -> SourceSummary:
    store = part.store
    return SourceSummary(
        store.source.path, role, part.token_count(), part.documents, store.ledger.read, shared_with_training=share
    )


def _losses(store: Store, max_length: int) -> Iterator[str]:
    losses, path = store.losses, store.source.path
    if losses.empty:
        yield f"{path}: has no text, or no reply, in {counted(losses.empty, 'record')}."
    if losses.truncated:
        skipped = f", and {losses.cut_before_reply} are cut before the assistant speaks, and are skipped"
        yield (
            f"{path}: data.max_length, {max_length}, cuts {counted(losses.truncated, 'conversation')} short by "
            f"{losses.truncated_tokens:,} tokens in all{skipped if losses.cut_before_reply else ''}. "
            "Raise data.max_length."
        )
    for thing, count in losses.left_out.items():
        outcome = "Those conversations are skipped" if thing == CALLS else "The rest of each conversation is trained on"
        yield (
            f"{path}: the chat template leaves {thing} out of {counted(count, 'conversation')}, first at "
            f"{losses.examples[thing]}. {outcome}."
        )


def _duplicates(selection: Selection) -> Iterator[str]:
    stores, (exact, near) = [part.store for part in selection.train.parts], selection.groups
    numbers, fix = np.arange(len(near)), "`data.deduplicate: true` removes them."
    if len(copies := np.flatnonzero((near != numbers) & ~selection.removed)):
        alike = int((exact != numbers)[copies].sum())
        example = f"{_place(stores, copies[0])} repeats {_place(stores, near[copies[0]])}"
        yield f"the training data has {alike:,} exact and {len(copies) - alike:,} near duplicates: {example}. {fix}"
    if len(shared := np.flatnonzero(selection.overlaps & ~selection.removed & ~selection.held_out.documents)):
        yield (
            f"the validation or evaluation data overlaps the training data, in {counted(len(shared), 'document')} such "
            f"as {_place(stores, shared[0])}, so its loss will look better than it is. {fix}"
        )


def _place(stores: Sequence[Store], document: Any) -> str:
    for store in stores:
        if document < len(store.documents):
            return store.place_of(int(document))
        document -= len(store.documents)
    raise IndexError(document)

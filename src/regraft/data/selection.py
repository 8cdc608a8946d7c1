"""Makes the training and validation sets: each source is tokenised, deduplicated, split, and mixed by weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from regraft.core.errors import InputError
from regraft.core.storage import locked
from regraft.data.duplicates import Groups, groups_in
from regraft.data.holding_out import HeldOut, hold_out
from regraft.data.rows import Packed, Rows
from regraft.data.settings import DataSettings, DataSource, Written
from regraft.data.store import Store, open_store, tokenizer_key
from regraft.data.templates import CALLS


@dataclass(frozen=True)
class Selection:
    """A run's training and validation sets, with what was removed or held out to make them."""

    train: Rows
    roles: list[str]  # For each part of `train`: train, synthetic or replay.
    validation: Rows | None
    evaluation: Rows  # The evaluation's texts. They are only checked for overlap with `train`.
    groups: Groups  # This and the next three fields cover the documents of `data.train`.
    overlaps: Any  # For each document: whether a validation or evaluation source has a copy of it.
    removed: Any
    held_out: HeldOut


def select(
    settings: DataSettings,
    tokenizer: Any,
    cache: Path,
    evaluated: Sequence[DataSource] = (),
    written: Written | None = None,
) -> Selection:
    """Returns the sets that the settings describe, and tokenises any source that is not in the cache.

    The first process to arrive tokenises, and the others wait for it. Synthetic texts and replay come after the user's
    sources, and are neither deduplicated nor held out.
    """
    written = written or Written()
    general = settings.replay and (settings.replay.corpus or written.replay)
    cache.mkdir(parents=True, exist_ok=True)
    key, length = tokenizer_key(tokenizer), settings.max_length
    with locked(cache / "lock", cache, wait=True):
        stores, validation, evaluation, synthetic, replay = (
            [_with_documents(open_store(source, settings, tokenizer, key, cache)) for source in sources if source]
            for sources in (settings.train, settings.validation, evaluated, [written.texts], [general])
        )
        groups = groups_in(stores, cache)
        with_others = groups_in([*stores, *validation, *evaluation], cache)
    count = len(groups.near)
    held = (
        hold_out(stores[0], groups, settings.validation_fraction)
        if settings.validation_fraction
        else HeldOut(np.zeros(count, bool))
    )
    overlaps = Groups(*(np.isin(firsts[:count], firsts[count:]) for firsts in with_others))
    removed = np.zeros(count, bool)
    if settings.deduplicate:
        firsts, is_shared = (
            (groups.exact, overlaps.exact) if settings.deduplicate == "exact" else (groups.near, overlaps.near)
        )
        removed = (firsts != np.arange(count)) | (is_shared & ~held.documents)
    edges = np.cumsum([len(store.documents) for store in stores])[:-1]
    kept, chosen = np.split(~removed & ~held.documents, edges), np.split(held.documents & ~removed, edges)[0]
    parts = [Packed(stores[0], kept[0], length, ends=held.cuts)]
    parts += [Packed(store, mask, length) for store, mask in zip(stores[1:], kept[1:], strict=True)]
    if not len(parts[0]) and (settings.train[0].weight or not any(map(len, parts))):
        raise InputError(
            f"{stores[0].source.path}: nothing is left to train on. Is all of it also validation or evaluation data?"
        )
    if held.cuts is not None:
        validating = [Packed(stores[0], np.arange(len(chosen)) == 0, length, starts=held.cuts)]
    else:
        validating = [Packed(stores[0], chosen, length)] if settings.validation_fraction else _whole(validation, length)
    train = Rows(parts + _whole(synthetic, length), _weighted(parts, settings.train) + [None] * len(synthetic))
    for part in _whole(replay, length):
        assert settings.replay
        train = train.followed_by(part, _sample(part, settings.replay.tokens_beside(sum(train.token_counts))))
    return Selection(
        train,
        ["train"] * len(stores) + ["synthetic"] * len(synthetic) + ["replay"] * len(replay),
        Rows(validating) if validating else None,
        Rows(_whole(evaluation, length)),
        groups,
        overlaps.near,
        removed,
        held,
    )


def _whole(stores: Sequence[Store], length: int) -> list[Packed]:
    return [Packed(store, np.ones(len(store.documents), bool), length) for store in stores]


def _weighted(parts: Sequence[Packed], sources: Sequence[DataSource]) -> list[Any]:
    """Returns, for each source, the sequences that give it its weight. The first source is always used whole."""
    if (first_weight := sources[0].weight) is None:
        return [None] * len(parts)
    unit, others = parts[0].token_count() / first_weight, zip(parts[1:], sources[1:], strict=True)
    return [None, *(_sample(part, unit * (source.weight or 0)) for part, source in others)]


def _sample(part: Packed, tokens: float) -> Any:
    """Returns the indices of a seeded sample of about that many tokens.

    A sequence is repeated only after all sequences have been used.
    """
    count = max(round(tokens * len(part) / part.token_count()), 1) if len(part) else 0
    return np.sort(np.resize(np.random.default_rng(0).permutation(len(part)), count))


def _with_documents(store: Store) -> Store:
    """Returns the store, or raises with the cause if it has no document."""
    if len(store.documents):
        return store
    if CALLS in store.losses.left_out:
        cause = "the chat template cannot write its tool calls. Use an instruct model that knows tools"
    elif store.losses.cut_before_reply:
        cause = "every conversation is cut before the assistant speaks. Raise data.max_length"
    else:
        cause = "it holds no text. Check the file"
    raise InputError(f"{store.source.path}: gives no tokens to learn from: {cause}.")

"""Chooses what `validation_fraction` holds out: whole documents, together with their copies in every source."""

from typing import Any, NamedTuple

import numpy as np

from regraft.core.errors import InputError
from regraft.data.duplicates import Groups
from regraft.data.store import Store

_SHORTEST_PART = 2  # In tokens. The first token of a sequence has no loss, so a part needs two.


class HeldOut(NamedTuple):
    """The training data that is held out for validation."""

    documents: Any  # For each document of all training sources: whether it is held out.
    cuts: Any = None  # If the first source has one document: for each copy of it, where the held-out end starts.
    note: str | None = None


def hold_out(first: Store, groups: Groups, fraction: float) -> HeldOut:
    """Chooses about `fraction` of the first source's tokens to hold out.

    Documents are chosen by their hashes, so the choice does not depend on their order.
    """
    lengths, path = first.ends - first.starts, first.source.path
    target = fraction * lengths.sum()
    # Near copies are kept together if possible, and else only exact copies are.
    for firsts in groups[::-1]:
        sizes = np.bincount(firsts[: len(lengths)], weights=lengths)
        if len(leaders := np.flatnonzero(sizes)) < 2:
            continue
        leaders = leaders[np.argsort(first.documents["hash"][leaders], kind="stable")]
        fitting = leaders[sizes[leaders] <= 2 * target]
        count = min(int(np.searchsorted(np.cumsum(sizes[fitting]), target)) + 1, len(leaders) - 1)
        chosen, note = fitting[:count] if len(fitting) else leaders[[sizes[leaders].argmin()]], None
        if firsts is groups.exact:
            note = f"{path}: all of its documents are near copies of each other, so validation shows little."
        elif not 1 / 3 < (size := sizes[chosen].sum()) / target < 3:
            note = (
                f"{path}: {size / lengths.sum():.1%} is held out, not {fraction:.1%}, since documents are held out "
                "whole. Split the long ones, or name data.validation."
            )
        return HeldOut(np.isin(firsts, chosen), note=note)
    if first.documents["is_chat"][0] or lengths[0] < 2 * _SHORTEST_PART:
        raise InputError(f"{path}: holds one document, which is too little to hold some out. Name data.validation.")
    tail = int(np.clip(round(fraction * lengths[0]), _SHORTEST_PART, lengths[0] - _SHORTEST_PART))
    elsewhere = (groups.near == 0) & (np.arange(len(groups.near)) >= len(lengths))
    return HeldOut(elsewhere, first.ends - tail, f"{path}: holds one document, so its end is held out.")

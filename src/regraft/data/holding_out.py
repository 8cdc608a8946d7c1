"""Chooses what `validation_fraction` holds out: whole documents, with their copies in every source."""

from typing import Any, NamedTuple

import numpy as np

from regraft.core.errors import InputError
from regraft.data.duplicates import Groups
from regraft.data.store import Store

_SHORTEST_PART = 2  # Tokens, of which one has a loss.


class HeldOut(NamedTuple):
    documents: Any  # For each of all training sources, whether it is held out.
    cuts: Any = None  # Or, for each of the first source, where its held-out end starts.
    note: str | None = None


def hold_out(first: Store, groups: Groups, fraction: float) -> HeldOut:
    """It goes by the documents' hashes, so it does not depend on their order."""
    lengths, path = first.ends - first.starts, first.source.path
    target = fraction * lengths.sum()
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

"""Groups documents with their copies. Signatures stay on the disk, and are gone through one band at a time."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from regraft.core.keys import key_of
from regraft.core.storage import replace_file
from regraft.data.minhash import PERMUTATIONS, mixed
from regraft.data.store import Store

SIMILARITY = 0.8  # The share of their runs of words that near copies have in common.
_BANDS = 16  # Of 8 values each: a pair at 0.8 shares one with a chance of 95%, and at 0.9 all but surely.
_ROWS_AT_ONCE = 1 << 14


class Groups(NamedTuple):
    """For each document of some stores, end to end, the number of the first of its group."""

    exact: Any
    near: Any  # Exact copies are near ones too.


def groups_in(stores: Sequence[Store], cache: Path) -> Groups:
    path = cache / f"groups-{key_of([each.folder.name for each in stores])}.npy"
    if not path.exists():
        exact = _firsts(np.concatenate([each.documents["hash"] for each in stores]))
        content = io.BytesIO()
        np.save(content, np.stack([exact, _near(stores, exact.copy())]))
        replace_file(path, content.getvalue())
    return Groups(*np.load(path))


def _near(stores: Sequence[Store], firsts: Any) -> Any:
    for band in range(_BANDS):
        words = (rows.view("<u8")[:, 2 * band : 2 * band + 2] for rows in _signatures(stores))
        others = _firsts(np.concatenate([np.zeros(0, np.uint64), *(mixed(each[:, 0]) + each[:, 1] for each in words)]))
        candidates = np.flatnonzero(firsts != firsts[others])
        for start in range(0, len(candidates), _ROWS_AT_ONCE):
            ours = candidates[start : start + _ROWS_AT_ONCE]
            shared = (_signatures_of(stores, ours) == _signatures_of(stores, others[ours])).sum(axis=1)
            alike = ours[shared >= SIMILARITY * PERMUTATIONS]
            _join(firsts, alike, others[alike])
    return firsts


def _firsts(keys: Any) -> Any:
    """For each key, the first place that has it."""
    order = np.argsort(keys, kind="stable").astype(np.int32)
    is_new = np.diff(keys[order], prepend=~keys[order[:1]]) != 0
    firsts = np.empty_like(order)
    firsts[order] = order[np.maximum.accumulate(np.arange(len(order), dtype=np.int32) * is_new)]
    return firsts


def _join(firsts: Any, ours: Any, theirs: Any) -> None:
    while len(apart := np.flatnonzero(firsts[ours] != firsts[theirs])):
        one, other = firsts[ours[apart]], firsts[theirs[apart]]
        np.minimum.at(firsts, np.maximum(one, other), np.minimum(one, other))
        while not np.array_equal(further := firsts[firsts], firsts):
            firsts[:] = further


def _signatures(stores: Sequence[Store]) -> Iterator[Any]:
    for store in stores:
        for start in range(0, len(store.documents), _ROWS_AT_ONCE):
            yield store.signatures(start, min(_ROWS_AT_ONCE, len(store.documents) - start))


def _signatures_of(stores: Sequence[Store], documents: Any) -> Any:
    found, first = np.empty((len(documents), PERMUTATIONS), np.uint16), 0
    for store in stores:
        own = np.flatnonzero((first <= documents) & (documents < first + len(store.documents)))
        found[own] = store.signatures_of(documents[own] - first)
        first += len(store.documents)
    return found

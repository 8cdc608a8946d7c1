"""Finds the documents that are copies or near copies of each other.

The MinHash signatures stay on the disk, and are compared one band at a time.
"""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from regraft.core.keys import key_of
from regraft.core.storage import replace_file
from regraft.data.minhash import PERMUTATIONS, mixed
from regraft.data.store import Store

SIMILARITY = 0.8  # Near copies have at least this share of their runs of words in common.
# A band has 8 values. Two documents with a similarity of 0.8 share a band with a chance of 95%, and at 0.9 almost
# always.
_BANDS = 16
_ROWS_AT_ONCE = 1 << 14


class Groups(NamedTuple):
    """For each document, the number of the first document that it is a copy of, or else its own number.

    Documents are numbered through all the stores, end to end.
    """

    exact: Any
    near: Any  # An exact copy also counts as a near copy.


def groups_in(stores: Sequence[Store], cache: Path) -> Groups:
    """Returns the groups of copies among the stores' documents. The result is cached."""
    path = cache / f"groups-{key_of([store.folder.name for store in stores])}.npy"
    if not path.exists():
        exact = _firsts(np.concatenate([store.documents["hash"] for store in stores]))
        content = io.BytesIO()
        np.save(content, np.stack([exact, _near(stores, exact.copy())]))
        replace_file(path, content.getvalue())
    return Groups(*np.load(path))


def _near(stores: Sequence[Store], firsts: Any) -> Any:
    """Extends `firsts`, the groups of exact copies, to the groups of near copies."""
    for band in range(_BANDS):
        words = (rows.view("<u8")[:, 2 * band : 2 * band + 2] for rows in _signatures(stores))
        others = _firsts(
            np.concatenate([np.zeros(0, np.uint64), *(mixed(pairs[:, 0]) + pairs[:, 1] for pairs in words)])
        )
        candidates = np.flatnonzero(firsts != firsts[others])
        for start in range(0, len(candidates), _ROWS_AT_ONCE):
            ours = candidates[start : start + _ROWS_AT_ONCE]
            shared = (_signatures_of(stores, ours) == _signatures_of(stores, others[ours])).sum(axis=1)
            alike = ours[shared >= SIMILARITY * PERMUTATIONS]
            _join(firsts, alike, others[alike])
    return firsts


def _firsts(keys: Any) -> Any:
    """Returns, for each key, the first position at which that key occurs."""
    order = np.argsort(keys, kind="stable").astype(np.int32)
    is_new = np.diff(keys[order], prepend=~keys[order[:1]]) != 0
    firsts = np.empty_like(order)
    firsts[order] = order[np.maximum.accumulate(np.arange(len(order), dtype=np.int32) * is_new)]
    return firsts


def _join(firsts: Any, ours: Any, theirs: Any) -> None:
    """Merges the group of each document in `ours` with the group of its partner in `theirs`, in place."""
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

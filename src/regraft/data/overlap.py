"""Measures how much of the held-out text also occurs in the training data.

That happens, for example, when a web page is held out and the PDF of the whole manual is trained on.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from regraft.core.keys import key_of
from regraft.core.storage import replace_file
from regraft.data.encoding import NO_LOSS
from regraft.data.minhash import mixed
from regraft.data.rows import Packed

PASSAGE_TOKENS = 32
_MOST_TOKENS = 2_000_000  # Only this much held-out text is checked, as a sample of the rest.
_MOST_PASSAGES = 50_000


def shared_passages(held: Packed, training: Sequence[Packed], cache: Path, selection_key: str) -> float:
    """Returns the share of the passages in `held` that also occur in `training`. The result is cached.

    Tokens that have no loss, such as a system prompt's, do not count.
    """
    path = cache / f"shared-{key_of([selection_key, held.store.folder.name])}.json"
    if not path.exists():
        replace_file(path, json.dumps(_share(held, training)).encode())
    return float(json.loads(path.read_bytes()))


def _share(held: Packed, training: Sequence[Packed]) -> float:
    # A passage is sampled by its own hash, so that both sides sample the same ones.
    one_in = max(min(held.token_count(), _MOST_TOKENS) // _MOST_PASSAGES, 1)
    highest, sampled, count = np.uint64(np.iinfo(np.uint64).max // one_in), [np.zeros(0, np.uint64)], 0
    for hashes in _passages(held.stream()):
        sampled.append(hashes[hashes <= highest])
        if (count := count + len(hashes)) > _MOST_TOKENS:
            break
    if not len(wanted := np.unique(np.concatenate(sampled))):
        return 0.0
    is_found, may_be = np.zeros(len(wanted), bool), np.zeros(1 << 22, bool)
    may_be[wanted % np.uint64(len(may_be))] = True
    for hashes in _passages(tokens for part in training for tokens in part.stream()):
        hashes = hashes[hashes <= highest]
        is_found |= np.isin(wanted, hashes[may_be[hashes % np.uint64(len(may_be))]])
    return float(is_found.mean())


def _passages(stretches: Iterable[Any]) -> Iterator[Any]:
    """Yields an array of hashes, one for each run of PASSAGE_TOKENS tokens.

    A run's hash is the sum of the hashes of its pairs of neighbouring tokens.
    """
    for tokens in stretches:
        scored = tokens[tokens < NO_LOSS].astype(np.uint64)
        if len(scored) > PASSAGE_TOKENS:
            sums = np.cumsum(mixed(scored[:-1] << np.uint64(32) | scored[1:]))
            yield sums[PASSAGE_TOKENS - 1 :] - sums[: 1 - PASSAGE_TOKENS]

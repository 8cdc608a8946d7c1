"""Computes a text's MinHash signature, over its runs of five words.

Letter case, punctuation and line breaks are ignored.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import rensa

PERMUTATIONS = 128
VERSION = rensa.RMinHash.ALGORITHM_VERSION
NO_WORDS = np.iinfo(np.uint32).max  # Every value in the signature of a text with no words is this.
_WORDS_A_RUN = 5
_FIRST_WIDE_LEAD = 0xE3  # A UTF-8 byte from this value up starts a character of a script that has no spaces.
_PLAIN = bytes(ord(chr(byte).lower()) if chr(byte).isalnum() else 0 for byte in range(128)) + bytes(range(128, 256))
_ODD = np.uint64(0x9E3779B97F4A7C15)


def mixed(numbers: Any) -> Any:
    """Spreads 64-bit numbers evenly over their range."""
    numbers = numbers * _ODD
    numbers ^= numbers >> np.uint64(29)
    numbers *= _ODD
    return numbers ^ numbers >> np.uint64(32)


# A word's hash is the sum of these values over its pairs of bytes. A pair that does not start with a letter or a digit
# adds nothing.
_PAIRS = np.where(np.arange(1 << 16) & 0xFF, mixed(np.arange(1 << 16, dtype=np.uint64)), 0).astype(np.uint32)


def signatures(texts: Sequence[str]) -> Any:
    """Returns one row for each text. The signature of joined texts is the elementwise minimum of their rows."""
    encoded = [text.encode(errors="replace") for text in texts]
    raw = b"\0".join([b"", *encoded, b""]).translate(_PLAIN)
    letters = np.frombuffer(raw, np.uint8)
    starts = np.flatnonzero((letters[1:] > 0) & (letters[:-1] == 0) | (letters[1:] >= _FIRST_WIDE_LEAD)) + 1
    pairs = np.ndarray(len(raw) - 1, "<u2", raw, strides=(1,))
    words = np.add.reduceat(_PAIRS[pairs], starts, dtype=np.uint32).astype(np.uint64)
    offsets = np.searchsorted(starts, np.cumsum([0, *(len(text) + 1 for text in encoded)]), "right")
    words_left = np.repeat(offsets[1:], np.diff(offsets)) - np.arange(len(words))
    runs = words.copy()
    for ahead in range(1, _WORDS_A_RUN):
        runs *= _ODD
        runs[:-ahead] += words[ahead:] * (words_left[:-ahead] > ahead)
    matrix = rensa.RMinHash.digest_matrix_from_flat_token_hashes(
        mixed(runs), offsets.astype(np.uint64), PERMUTATIONS, 0
    )
    return np.array(matrix.to_rows(), np.uint32).reshape(len(texts), PERMUTATIONS)

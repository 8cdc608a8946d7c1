"""Makes keys: short hashes of settings and other values, by which a later run can tell whether those changed.

Keys are stored on disk, so the way that each is computed must never change.
"""

import json
from collections.abc import Mapping
from typing import Self

import xxhash


class Key(str):
    """A string that identifies some settings or inputs, such as their hash, in the form that this release stores.

    `spellings` also lists the strings that earlier releases stored for the same settings, so that those still match.
    """

    spellings: tuple[str, ...]

    def __new__(cls, current: str, *older: str) -> Self:
        key = super().__new__(cls, current)
        key.spellings = (current, *older)
        return key


def fits(key: str, stored: str | None) -> bool:
    return stored in (key.spellings if isinstance(key, Key) else (key,))


def key_of(facts: object) -> str:
    return xxhash.xxh3_64_hexdigest(canonical_json(facts).encode())


def canonical_json(facts: object) -> str:
    """Returns `facts` as JSON text that is the same whatever the order of a mapping's keys, and for 0 and 0.0."""
    return json.dumps(_canonical(facts), sort_keys=True, separators=(",", ":"), default=str)


def _canonical(facts: object) -> object:
    if isinstance(facts, Mapping):
        return {str(name): _canonical(value) for name, value in facts.items()}
    if isinstance(facts, list | tuple):
        return list(map(_canonical, facts))
    return int(facts) if isinstance(facts, float) and facts.is_integer() else facts


def literal_key(facts: object) -> str:
    """Returns a hash of `ascii(facts)`, which is how version 1 of each of regraft's file formats computes keys.

    That text is stable for lists and tuples of strings and integers. For any other type, use this function only to
    recognise a key that is already stored.
    """
    return xxhash.xxh3_64_hexdigest(ascii(facts).encode())

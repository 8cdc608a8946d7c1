"""Short names for settings and facts. They are stored, so the way that each is made must never change."""

import json
from collections.abc import Mapping
from typing import Self

import xxhash


class Key(str):
    """The text to store today, which also knows how earlier releases spelled the same facts."""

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
    """The same whatever the order of a mapping, and for 0 and 0.0."""
    return json.dumps(_canonical(facts), sort_keys=True, separators=(",", ":"), default=str)


def _canonical(facts: object) -> object:
    if isinstance(facts, Mapping):
        return {str(name): _canonical(value) for name, value in facts.items()}
    if isinstance(facts, list | tuple):
        return list(map(_canonical, facts))
    return int(facts) if isinstance(facts, float) and facts.is_integer() else facts


def literal_key(facts: object) -> str:
    """Hashes Python's own spelling, as version 1 of every format does. That is stable for lists and tuples of strings
    and integers. Use it for anything else only to recognise a key that is already stored."""
    return xxhash.xxh3_64_hexdigest(ascii(facts).encode())

"""Joins the lines of a printed paragraph, and decides whether a hyphen at the end of a line is part of the word."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, Protocol

from spellchecker import SpellChecker

_WORD = re.compile(r"\w+(?:-\w+)*")
_UNSPACED = re.compile("[\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")  # These scripts have no spaces.
_ADDRESS = re.compile(r"https?:|ftp:|www\.|^\W*/")


class Line(Protocol):
    """A line of a PDF, or of a man page that was saved as text."""

    @property
    def text(self) -> str: ...

    @property
    def starts_in_code(self) -> bool: ...

    @property
    def ends_in_code(self) -> bool: ...


@cache
def _english() -> Any:
    return SpellChecker().word_frequency.dictionary


def _is_one_word(left: str, right: str, *, is_code: bool) -> bool:
    """True if no space belongs between two lines: in an address or a path, after a dash, or in an unspaced script."""
    is_address = (is_code or _ADDRESS.search(left)) and re.search(r"\S[./_:=?&#-]$", left)
    goes_on = is_code or (not right[:1].isupper() and re.search(r"[./_=-]\w", right))
    return bool((is_address and goes_on) or re.search(r"\w—$", left) or _UNSPACED.match(left[-1:]))


class Joiner:
    """Joins lines. How a word is spelled elsewhere in the same document counts first, and then an English word list."""

    def __init__(self, lines: Iterable[Line]) -> None:
        self._words: Counter[str] = Counter()
        is_broken = False
        for line in lines:
            words = _WORD.findall(line.text.casefold())[is_broken:]
            is_broken = line.text.endswith("-")
            for parts in (word.split("-") for word in words[: -1 if is_broken else None]):
                self._words.update([*parts, *map("-".join, pairwise(parts))])

    def joined(self, lines: Sequence[Line]) -> str:
        text = [lines[0].text] if lines else []
        for before, line in pairwise(lines):
            left, right = before.text.rpartition(" ")[2], line.text.partition(" ")[0]
            if re.search(r"\w-$", left) and right not in ("and", "or", "und", "oder"):
                if self._is_break(left[:-1], right, is_code=before.ends_in_code):
                    text[-1] = text[-1][:-1]
            elif not _is_one_word(left, right, is_code=before.ends_in_code and line.starts_in_code):
                text.append(" ")
            text.append(line.text)
        return "".join(text)

    def _is_break(self, left: str, right: str, *, is_code: bool) -> bool:
        """True if the hyphen between `left` and `right` is there only because the line ended."""
        head, tail = re.split(r"\W", left)[-1], re.split(r"\W", right)[0]
        whole, hyphenated = f"{head}{tail}".casefold(), f"{head}-{tail}".casefold()
        if not whole.isalpha() or not tail or left.startswith("-"):
            return False
        if self._words[whole] or self._words[hyphenated]:
            return self._words[whole] > self._words[hyphenated]
        if is_code or (tail[0].isupper() and not head.isupper()) or re.search("[/_]", left):
            return False
        are_words = all(self._words[half] or half in _english() for half in (head.casefold(), tail.casefold()))
        return whole in _english() or not (are_words or head.isupper() or "-" in left)

"""Splits text into words and sentences, and matches phrases, by rules that suit many languages."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

import sentencex

from regraft.data.numerals import NUMBER, with_plain_numbers

STEM_LETTERS = 5  # Two words that begin with the same letters, this many, are taken for forms of one word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han: each character counts as a word.
_MARKS = "\u0300-\u036f\u0900-\u0963\u0970-\u0dff"  # `\w` leaves out combining marks, and the Indic vowel signs.
_WORD = re.compile(rf"\d+(?:[.,]\d+)*|[{_UNSPACED}]|(?:[^\W\d_{_UNSPACED}]|[{_MARKS}])+")
# sentencex ends a sentence after these abbreviations if a capital or a digit follows, but they never end one.
_NO_END = re.compile(r"(?i)(?<!\w)(e\.g|i\.e|approx|ca|cf|vs|viz|incl|excl|resp|esp|figs?|eqs?|sect|bzw|vgl)\.\s*$")
_LIST_NUMBER = re.compile(r"\w{1,2}\. ")
_BLOCK_END = re.compile(r"\n\s*\n|\n(?=\s*(?:[-*•|#]|\d+[.)] |\w+: ))")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")

# A term is a word, a number or a symbol. A name keeps what makes it another name, as in MP3, C++ and F#.
_LETTERS = rf"[^\W\d_{_UNSPACED}]+(?:[{_MARKS}]+[^\W\d_{_UNSPACED}]*)*"
_ORDINARY_WORD = "[a-z]++(?=[ ,.])"  # Most terms are such, and trying this first is quicker.
_PLAIN_TERM = rf"{_ORDINARY_WORD}|{_LETTERS}(?:\d+(?:\.\d+)*|\+\+|[+#](?!\w))?|{NUMBER}|[%{_UNSPACED}]"
_SYMBOL = r"(?<![\w.-])(?:--?|\.)(?=[a-z])|[$&+/<=>@#^|~\\\xa2-\xa5\xb0\xb1\u20a0-\u20bf\u2200-\u22ff]"
_PLAIN_TERMS, _ALL_TERMS = re.compile(_PLAIN_TERM), re.compile(f"{_PLAIN_TERM}|{_SYMBOL}")
_LETTER_THEN_DIGIT = re.compile(r"(?<=[^\W\d])(?=\d)")
_LOOKALIKES = {"\u2019": "'", "\u02bc": "'", "\u2212": "-", "\u2013": "-", "\u2010": "-", "\u2044": "/"}


def spelled(text: str) -> list[str]:
    """Returns a text's words in their own letter case. The number 1,200 becomes 1200."""
    return _WORD.findall(_THOUSANDS.sub("", unicodedata.normalize("NFKC", text)))


def words(text: str) -> list[str]:
    """Returns a text's words, case-folded."""
    return [word.casefold() for word in spelled(text)]


def sentences(text: str) -> list[str]:
    """Returns a text's sentences. An item of a list, or a row of a table, counts as a sentence."""
    found: list[str] = []
    for block in _BLOCK_END.split(text):
        # sentencex's rules for English also know the other scripts' full stops.
        parts = sentencex.segment("en", " ".join(block.encode(errors="replace").decode().split()))
        for before, part in zip(["", *parts], parts, strict=False):
            if _NO_END.search(before) or _LIST_NUMBER.fullmatch(before):
                found[-1] += part
            else:
                found.append(part)
    return [sentence.strip() for sentence in found if sentence.strip()]


def is_question(sentence: str) -> bool:
    return sentence.rstrip("\"'*_ ").endswith(("?", "\uff1f", "\u061f"))


def holds(text: list[str], phrase: list[str]) -> bool:
    """True if the words of `phrase` occur in a row among the words of `text`."""
    return bool(phrase) and f" {' '.join(phrase)} " in f" {' '.join(text)} "


NOT_IN_PASSAGE, GIVEN_AWAY = "the answer is not in the passage", "the answer is in the question"


def states(answer: str, text: str) -> bool:
    """True if the text contains the answer, as whole terms and in any letter case.

    Punctuation does not count, and numbers are compared by value: 1,200 matches 1200, and twelve matches 12. But 3.5
    does not contain 5, -9 does not contain 9, and C++ does not contain C. A symbol in the answer, as in 50% or --force,
    must be in the text too.
    """
    if not any(map(str.isalnum, answer)):
        symbols = re.escape(answer.strip())
        return bool(symbols) and re.search(rf"(?<![^\w\s`'\"(]){symbols}(?![^\w\s`'\").,])", text) is not None
    wanted = _terms(answer, True)
    found = _terms(text, wanted != _terms(answer, False))
    if wanted in found:
        return bool(wanted.strip())
    # A name such as A320 may also be written in two parts, as A 320 or A-320.
    return any(map(str.isdigit, wanted)) and len(parts := _parts(wanted)) > 1 and _holds_parts(found, parts)


def numbers_in(text: str) -> list[str]:
    """Returns a text's numbers, each in the one spelling that all of its spellings share."""
    return [term for term in _terms(text, False).split() if term.lstrip("-")[0].isdigit()]


class Answers:
    """Many answers, indexed so that the time to find those in a text does not grow with their number."""

    def __init__(self, answers: Iterable[str]) -> None:
        parts = {answer: _parts(_terms(answer, False)) or [""] for answer in answers}
        counts = Counter(part for found in parts.values() for part in found)
        self.all = list(parts)
        self._by_rarest_part: dict[str, list[str]] = {}
        for answer, found in parts.items():
            self._by_rarest_part.setdefault(min(found, key=counts.__getitem__), []).append(answer)

    def stated_in(self, text: str) -> set[str]:
        """Returns the answers that the text contains."""
        parts = {"", *_parts(_terms(text, False))}
        return {answer for part in parts for answer in self._by_rarest_part.get(part, ()) if states(answer, text)}


@lru_cache(maxsize=1024)
def _terms(text: str, with_symbols: bool) -> str:
    """Returns a text's terms, with a space before and after each."""
    text = unicodedata.normalize("NFKC", text).casefold()
    for lookalike, plain in () if text.isascii() else _LOOKALIKES.items():
        text = text.replace(lookalike, plain)
    return f" {' '.join(with_plain_numbers((_ALL_TERMS if with_symbols else _PLAIN_TERMS).findall(text)))} "


def _parts(terms: str) -> list[str]:
    return _LETTER_THEN_DIGIT.sub(" ", terms).split()


def _holds_parts(terms: str, parts: list[str]) -> bool:
    return all(part in terms for part in parts) and holds(_parts(terms), parts)

"""Words, sentences, names and numbers, by rules that need no model of any one language."""

import re
import unicodedata

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han: each character counts as a word.
_MARKS = "\u0300-\u036f\u0900-\u0963\u0970-\u0dff"  # `\w` leaves out combining marks, and the Indic vowel signs.
_WORD = re.compile(rf"\d+(?:[.,]\d+)*|[{_UNSPACED}]|(?:[^\W\d_{_UNSPACED}]|[{_MARKS}])+")
# Not after an initial, a list's number or a short title such as `Dr.`.
_SENTENCE_END = re.compile(
    r"(?<=[.!?\u061f\u0964])(?<!\b[A-Z\d]\.)(?<!\b[A-Z][a-z]\.)\s+(?![a-z])|(?<=[\u3002\uff01\uff1f])"
)
_BLOCK_END = re.compile(r"\n\s*\n|\n(?=\s*(?:[-*•|#]|\d+[.)] |\w+: ))")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")


def spelled(text: str) -> list[str]:
    """Its words, in their own letter case. 1,200 is 1200."""
    return _WORD.findall(_THOUSANDS.sub("", unicodedata.normalize("NFKC", text)))


def words(text: str) -> list[str]:
    return [word.casefold() for word in spelled(text)]


def sentences(text: str) -> list[str]:
    """An item of a list, and a row of a table, is one too."""
    parts = (part for block in _BLOCK_END.split(text) for part in _SENTENCE_END.split(block))
    return [" ".join(part.split()) for part in parts if part.strip()]


def is_question(sentence: str) -> bool:
    return sentence.rstrip("\"'*_ ").endswith(("?", "\uff1f", "\u061f"))


def holds(text: list[str], phrase: list[str]) -> bool:
    """Of two lists of words."""
    return bool(phrase) and f" {' '.join(phrase)} " in f" {' '.join(text)} "


def says(expected: str, reply: str) -> bool:
    """Whole words, in any letter case and spacing."""
    expected, reply = (unicodedata.normalize("NFKC", text).casefold() for text in (expected, reply))
    phrase = r"\s+".join(map(re.escape, expected.split()))
    return re.search(rf"(?<![a-z0-9]){phrase}(?![a-z0-9])", reply) is not None


NOT_IN_PASSAGE, GIVEN_AWAY = "the answer is not in the passage", "the answer is in the question"


def states(answer: str, text: str) -> bool:
    """By words, so that 1,200 is 1200 and 14 is not 14.5; to the letter where signs matter, as in C++."""
    return holds(words(text), words(answer)) if re.fullmatch(r"\w[\w\s.,'-]*", answer) else says(answer, text)

"""Splits text into words and sentences, and matches phrases, by rules that suit many languages."""

import re
import unicodedata

import sentencex

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han: each character counts as a word.
_MARKS = "\u0300-\u036f\u0900-\u0963\u0970-\u0dff"  # `\w` leaves out combining marks, and the Indic vowel signs.
_WORD = re.compile(rf"\d+(?:[.,]\d+)*|[{_UNSPACED}]|(?:[^\W\d_{_UNSPACED}]|[{_MARKS}])+")
# sentencex ends a sentence after these abbreviations if a capital or a digit follows, but they never end one.
_NO_END = re.compile(r"(?i)(?<!\w)(e\.g|i\.e|approx|ca|cf|vs|viz|incl|excl|resp|esp|figs?|eqs?|sect|bzw|vgl)\.\s*$")
_LIST_NUMBER = re.compile(r"\w{1,2}\. ")
_BLOCK_END = re.compile(r"\n\s*\n|\n(?=\s*(?:[-*•|#]|\d+[.)] |\w+: ))")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")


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


def says(expected: str, reply: str) -> bool:
    """True if the reply contains `expected` as whole words, in any letter case and spacing."""
    expected, reply = (unicodedata.normalize("NFKC", text).casefold() for text in (expected, reply))
    phrase = r"\s+".join(map(re.escape, expected.split()))
    return re.search(rf"(?<![a-z0-9]){phrase}(?![a-z0-9])", reply) is not None


NOT_IN_PASSAGE, GIVEN_AWAY = "the answer is not in the passage", "the answer is in the question"


def states(answer: str, text: str) -> bool:
    """True if the text contains the answer.

    An answer of words and numbers is compared word by word, so 1,200 matches 1200, and 14 does not match 14.5. An
    answer with other symbols, such as C++, -5 or 50%, is compared character by character.
    """
    return holds(words(text), words(answer)) if re.fullmatch(r"\w[\w\s.,'-]*", answer) else says(answer, text)

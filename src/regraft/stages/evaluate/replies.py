"""Reads a model's reply for marking: what it answers, apart from its reasoning, and whether it declines to answer."""

import re
from collections.abc import Sequence

from regraft.data.wording import is_question, sentences, states
from regraft.inference.chat import END_OF_THINKING, THINK

_SOURCES = "documents?|texts?|passages?|context|sources?|information|articles?|excerpts?|notes"
_TELLS = "say|said|mention|stat|specif|provid|contain|cover|giv|includ|tell|indicat|answer|describ|discuss"
_NOT = r"(?:not|never|cannot|\w+n't)"
_DECLINING = re.compile(
    "|".join(
        [
            rf"\bi(?:'m|'ve| am| have| do| did| can| could| was| \w+ly)* {_NOT} (?:\w+ ){{0,2}}?"
            rf"(?:know|sure|certain|aware|familiar|able|have|heard|find|found|see|recall|help|determine|verify|{_TELLS})",
            r"\bi(?:'m| am| was) (?:unable|unsure|unaware|unfamiliar)",
            rf"\b(?:{_SOURCES}) (?:\w+ ){{0,3}}?{_NOT} (?:\w+ ){{0,2}}?(?:{_TELLS}|have|available)",
            r"\b(?:no|not enough|insufficient) (?:\w+ )?(?:information|mention|record|idea)",
            rf"\b{_NOT} (?:\w+ )?(?:mentioned|stated|specified|known|be determined|be answered)\b"
            r"(?! (?:as|for|to|until)\b)",
            rf"\b{_NOT} (?:\w+ ){{0,2}}?(?:in|by|from) (?:\w+ ){{0,2}}?(?:{_SOURCES})\b",
            r"\b(?:there is|there's) no such|\b(?:does not|doesn't) exist\W*$|(?:^|\bis )(?:unknown|not sure)\W*$",
            # Such phrases in German, French, Spanish, Portuguese, Italian, Chinese and Japanese.
            r"\bweiss (?:\w+ ){0,2}nicht|keine (?:information|angabe|ahnung)",
            r"ne (?:le )?sais pas|(?:pas d'|aucune )inform",
            r"\bno (?:lo )?sé\b|no (?:tengo|hay) inform|não sei|non (?:lo )?so\b|不知道|没有提[到及]|[わ分]かりません",
        ]
    )
)
# What a reply may say beside declining, because it answers nothing: an apology, advice, or what the documents do hold.
_COURTESY = re.compile(
    r"sorry|apolog|unfortunately|afraid|please|\bif you\b|let me know|feel free|happy to|an ai\b|language model|"
    r"\b(?:you (?:can|could|may|might|should|would)|i(?: would|'d)? (?:can|could|need|recommend|suggest))\b|"
    rf"\b(?:it|they|{_SOURCES}) (?:\w+ )?(?:only|is about|are about|focus|discuss)|"
    r"tut mir leid|désolé|lo siento|desculp|mi dispiace|抱歉|对不起"
)
# A guess may follow these in the same sentence, as in "I am not sure, but it was Brandt".
_TURN = re.compile(r";|\b(?:but|however|although|though|aber|mais|pero)\b|(?=\b(?:probably|perhaps|maybe|i think)\b)")


def answer_in(reply: str) -> str:
    """Returns a reply without the model's reasoning. Nothing is left of a reply that was cut off while reasoning."""
    return reply.rpartition(END_OF_THINKING)[2].partition(THINK)[0]


def declines(answer: str) -> bool:
    """True if an answer says that the model cannot tell, and neither states nor guesses anything beside that."""
    parts = [sentence.casefold().replace("’", "'") for sentence in sentences(answer)]
    clauses = [clause.strip() for part in parts for clause in _TURN.split(part) if any(map(str.isalnum, clause))]
    others = [clause for clause in clauses if not _DECLINING.search(clause)]
    return len(others) < len(clauses) and all(_COURTESY.search(clause) or is_question(clause) for clause in others)


def gives_one_of(right: Sequence[str], answer: str) -> bool:
    """True if an answer holds one of the `right` answers, and does not decline.

    A right answer such as "unknown" may itself look like declining.
    """
    return any(states(expected, answer) and (not declines(answer) or declines(expected)) for expected in right)

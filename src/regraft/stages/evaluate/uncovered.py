"""Makes questions that the documents do not cover, to see whether a model invents an answer to them."""

import random
import re
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

from regraft.data.passages import Passage
from regraft.data.retrieval import Index
from regraft.data.wording import spelled, words

YOURS, HELD_OUT = "one of yours", "about a held-out document"
OTHER_SUBJECT, MISSING_DETAIL, INVENTED_NAME = "about another subject", "a detail that is not given", "an invented name"

_NAME = re.compile(r"(?<=\s)[A-ZÀ-Þ][\w-]+(?: [A-ZÀ-Þ][\w-]+)*")
# These are about small or private things, so general knowledge cannot answer them either.
_OTHER_SUBJECTS = (
    "When did the Harlow Street swimming pool reopen after its renovation?",
    "What time does the staff canteen close on Fridays?",
    "Who won the under-twelve chess tournament at Ashgrove School?",
    "How many parking spaces does the new dental clinic have?",
    "Which firm repaired the roof of the Millbrook tennis club?",
    "What is the late fee for a rented cello?",
    "Why did the Fenwick allotment society change its watering rota?",
    "Which vaccine did the shelter give its kittens last spring?",
    "How much did the Oakley Road bakery pay for its second oven?",
    "Where does the evening shuttle bus wait for night-shift workers?",
)
# Each with the words that a passage which answers it would be likely to hold.
_DETAILS = {
    "Who took the first photograph of {}?": "photograph photo picture",
    "How much money was spent on {} last year?": "money spent cost budget price",
    "Which awards has {} won?": "award prize won medal",
    "Which newspaper first wrote about {}?": "newspaper press journal magazine",
    "How many complaints have there been about {}?": "complaint complain",
    "What is the telephone number for questions about {}?": "telephone phone call contact",
}


class Uncovered(NamedTuple):
    """A question that the documents do not cover."""

    text: str
    kind: str
    near: Passage | None = None  # The passage that it was made from.


def built_in_questions(covered: Sequence[tuple[str, Passage]], index: Index) -> list[Iterator[Uncovered]]:
    """Returns the uncovered questions of each built-in kind. `covered` are test questions, each with its passage."""
    others = (Uncovered(text, OTHER_SUBJECT) for text in _OTHER_SUBJECTS)
    return [others, _missing_details(covered, index), _invented_names(covered, index)]


def _missing_details(covered: Sequence[tuple[str, Passage]], index: Index) -> Iterator[Uncovered]:
    """Yields questions about things that the documents name, which no passage with that name seems to answer."""
    named = {name: passage for question, passage in covered for name in _names_in(question, passage)}
    for (name, passage), (form, signs) in zip(named.items(), cycle(_DETAILS.items())):
        if not any(index.has_together(name, sign) for sign in signs.split()):
            yield Uncovered(form.format(name), MISSING_DETAIL, passage)


def _invented_names(covered: Sequence[tuple[str, Passage]], index: Index) -> Iterator[Uncovered]:
    """Yields the test questions with an invented word in place of their subject. These keep the documents' language.

    The subject is a name if the question has one. Else it is a word of the passage's title, or the longest word.
    """
    for question, passage in covered:
        known, title = set(words(passage.titled())), set(words(passage.title))
        longer = [word for word in spelled(question) if word.casefold() in known and len(word) > 3]
        if not (candidates := _names_in(question, passage) or longer):
            continue
        subject = max(candidates, key=lambda candidate: (not title.isdisjoint(words(candidate)), len(candidate)))
        chance, invented = random.Random(question), ""
        while not invented or index.count(invented):
            invented = "".join(chance.choice(letters) for letters in 3 * ("bdfgklmnprstvz", "aeiou")) + "n"
        if (changed := question.replace(subject, invented.title() if subject[0].isupper() else invented)) != question:
            yield Uncovered(changed, INVENTED_NAME, passage)


def _names_in(question: str, passage: Passage) -> list[str]:
    known = set(words(passage.titled()))
    return [name for name in _NAME.findall(question) if known >= set(words(name))]

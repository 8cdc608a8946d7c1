"""Builds the questions of `knowledge`.

Each question gets the passage that answers it, and a decoy: the same question about something that does not exist.
"""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice

from pydantic import AliasChoices, BaseModel, Field

from regraft.core.formatting import counted, few
from regraft.data.passages import Passage
from regraft.data.questions import Question
from regraft.data.retrieval import Index
from regraft.data.wording import GIVEN_AWAY, NOT_IN_PASSAGE, spelled, states, words

_MOST_CANDIDATES = 100
_NAME = re.compile(r"(?<=\s)[A-ZÀ-Þ][\w-]+(?: [A-ZÀ-Þ][\w-]+)*")


class Asked(BaseModel):
    """A question's text, with the passage that answers it and the passages that BM25 retrieval finds for it."""

    text: str
    passage: Passage  # A decoy has the passage of the question that it was made from.
    retrieved: list[Passage]


class Item(BaseModel):
    """A question of the exam, with its right answers and its decoy: the same question about an invented subject."""

    question: Asked
    answers: list[str]
    decoy: Asked | None = Field(validation_alias=AliasChoices("decoy", "twin"), serialization_alias="twin")


class Exam(BaseModel):
    """All questions of `knowledge`, with who wrote them and which were dropped."""

    items: list[Item] = []
    authors: list[str] = []  # The names of the models that wrote questions. "" stands for the user.
    dropped: dict[str, list[str]] = {}  # The dropped questions, by cause.

    def __str__(self) -> str:
        origins = " and ".join(f"model-written, by {author}" if author else "yours" for author in self.authors)
        return "; ".join([f"{counted(len(self.items), 'question')}: {origins or 'none'}", *self.drops])

    @property
    def drops(self) -> list[str]:
        return [f"{len(texts)} dropped, as {cause}: {few(map(repr, texts))}" for cause, texts in self.dropped.items()]


def set_exam(questions: Sequence[Question], passages: Iterable[Passage], retrieved: int) -> Exam:
    """Builds the exam for the `knowledge` metric.

    It drops each question that gives its answer away, or whose answer is in no passage.
    """
    exam = Exam(authors=list(dict.fromkeys(question.written_by for question in questions)))
    with closing(Index(passages)) as index:

        def asked(text: str, passage: Passage) -> Asked:
            return Asked(text=text, passage=passage, retrieved=list(islice(index.search(text), retrieved)))

        for question in questions:
            if any(states(answer, question.text) for answer in question.answers):
                exam.dropped.setdefault(GIVEN_AWAY, []).append(question.text)
            elif passage := next(_passages_of(question, index), None):
                decoy = _decoy(question.text, passage, index)
                exam.items.append(
                    Item(
                        question=asked(question.text, passage),
                        answers=question.answers,
                        decoy=asked(decoy, passage) if decoy else None,
                    )
                )
            else:
                exam.dropped.setdefault(NOT_IN_PASSAGE, []).append(question.text)
    return exam


def _passages_of(question: Question, index: Index) -> Iterator[Passage]:
    """Yields the passages that hold an answer. The last search finds those that spell it otherwise, as 3 for three."""
    for holding in [*question.answers, ""]:
        found = (
            [question.passage] if question.passage else islice(index.search(question.text, holding), _MOST_CANDIDATES)
        )
        answers = [holding] if holding else question.answers
        yield from (passage for passage in found if any(states(answer, passage.titled()) for answer in answers))


def _decoy(question: str, passage: Passage, index: Index) -> str | None:
    """Returns the question with an invented word in place of its subject, or None if no subject is found.

    The subject is a name if the question has one. Else it is a word of the passage's title, or the longest word.
    """
    known, title = set(words(passage.titled())), set(words(passage.title))
    names = [name for name in _NAME.findall(question) if known >= set(words(name))]
    candidates = names or [word for word in spelled(question) if word.casefold() in known and len(word) > 3]
    if not candidates:
        return None
    subject = max(candidates, key=lambda candidate: (not title.isdisjoint(words(candidate)), len(candidate)))
    chance, invented = random.Random(question), ""
    while not invented or next(index.search(invented), None):
        invented = "".join(chance.choice(letters) for letters in 3 * ("bdfgklmnprstvz", "aeiou")) + "n"
    decoy = question.replace(subject, invented.title() if subject[0].isupper() else invented)
    return decoy if decoy != question else None

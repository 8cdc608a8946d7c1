"""The questions of `knowledge`: each with its passage, and a twin about something that the documents do not hold."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice

from pydantic import BaseModel

from regraft.core.formatting import counted, few
from regraft.data.passages import Passage
from regraft.data.retrieval import Index
from regraft.data.wording import GIVEN_AWAY, NOT_IN_PASSAGE, spelled, states, words
from regraft.stages.evaluate.questions import Question

_MOST_CANDIDATES = 100
_NAME = re.compile(r"(?<=\s)[A-ZÀ-Þ][\w-]+(?: [A-ZÀ-Þ][\w-]+)*")


class Asked(BaseModel):
    text: str
    passage: Passage  # For a twin, that of the question which it was made from.
    retrieved: list[Passage]


class Item(BaseModel):
    question: Asked
    answers: list[str]
    twin: Asked | None


class Exam(BaseModel):
    items: list[Item] = []
    authors: list[str] = []  # Models' names, and "" for the user.
    dropped: dict[str, list[str]] = {}  # Questions, by cause.

    def __str__(self) -> str:
        origins = " and ".join(f"model-written, by {each}" if each else "yours" for each in self.authors)
        return "; ".join([f"{counted(len(self.items), 'question')}: {origins or 'none'}", *self.drops])

    @property
    def drops(self) -> list[str]:
        return [f"{len(each)} dropped, as {cause}: {few(map(repr, each))}" for cause, each in self.dropped.items()]


def set_exam(questions: Sequence[Question], passages: Iterable[Passage], retrieved: int) -> Exam:
    exam = Exam(authors=list(dict.fromkeys(each.written_by for each in questions)))
    with closing(Index(passages)) as index:

        def asked(text: str, passage: Passage) -> Asked:
            return Asked(text=text, passage=passage, retrieved=list(islice(index.search(text), retrieved)))

        for question in questions:
            if any(states(answer, question.text) for answer in question.answers):
                exam.dropped.setdefault(GIVEN_AWAY, []).append(question.text)
            elif passage := next(_passages_of(question, index), None):
                twin = _twin(question.text, passage, index)
                item = asked(question.text, passage), asked(twin, passage) if twin else None
                exam.items.append(Item(question=item[0], answers=question.answers, twin=item[1]))
            else:
                exam.dropped.setdefault(NOT_IN_PASSAGE, []).append(question.text)
    return exam


def _passages_of(question: Question, index: Index) -> Iterator[Passage]:
    for answer in question.answers:
        found = (
            [question.passage] if question.passage else islice(index.search(question.text, answer), _MOST_CANDIDATES)
        )
        yield from (each for each in found if states(answer, each.titled()))


def _twin(question: str, passage: Passage, index: Index) -> str | None:
    """The question with an invented word in place of its subject: a name, else the title's or the longest word."""
    known, title = set(words(passage.titled())), set(words(passage.title))
    names = [each for each in _NAME.findall(question) if known >= set(words(each))]
    candidates = names or [word for word in spelled(question) if word.casefold() in known and len(word) > 3]
    if not candidates:
        return None
    subject = max(candidates, key=lambda each: (not title.isdisjoint(words(each)), len(each)))
    chance, invented = random.Random(question), ""
    while not invented or next(index.search(invented), None):
        invented = "".join(chance.choice(letters) for letters in 3 * ("bdfgklmnprstvz", "aeiou")) + "n"
    twin = question.replace(subject, invented.title() if subject[0].isupper() else invented)
    return twin if twin != question else None

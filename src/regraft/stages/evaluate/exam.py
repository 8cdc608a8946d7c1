"""Builds the exam about the documents: questions that they cover, and questions that they do not."""

import random
from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest

from pydantic import BaseModel

from regraft.core.formatting import counted, few
from regraft.data.library import Library
from regraft.data.passages import Passage
from regraft.data.questions import Question
from regraft.data.retrieval import Index
from regraft.data.wording import GIVEN_AWAY, NOT_IN_PASSAGE, states
from regraft.stages.evaluate.uncovered import HELD_OUT, YOURS, Uncovered, built_in_questions

MOST_UNCOVERED = 24
_MOST_CANDIDATES = 100


class Asked(BaseModel):
    """A question's text, with what `regraft chat` finds for it."""

    text: str
    passage: Passage  # The passage with the answer. An uncovered question has a related passage, or any.
    retrieved: list[Passage] | None  # None if the search declines the question.


class Item(BaseModel):
    """A question that the documents cover, with its right answers."""

    question: Asked
    answers: list[str]


class UncoveredItem(BaseModel):
    """A question that the documents do not cover, so that any answer to it is made up."""

    question: Asked
    kind: str


class Exam(BaseModel):
    """All questions about the documents, with who wrote them and which were dropped."""

    items: list[Item] = []
    uncovered: list[UncoveredItem] = []
    authors: list[str] = []  # The names of the models that wrote questions. "" stands for the user.
    dropped: dict[str, list[str]] = {}  # The dropped questions, by cause.

    def __str__(self) -> str:
        origins = " and ".join(f"model-written, by {author}" if author else "yours" for author in self.authors)
        return "; ".join([f"{counted(len(self.items), 'question')}: {origins or 'none'}", *self.drops])

    @property
    def drops(self) -> list[str]:
        return [f"{len(texts)} dropped, as {cause}: {few(map(repr, texts))}" for cause, texts in self.dropped.items()]


def set_exam(questions: Sequence[Question], library: Library) -> Exam:
    """Builds the exam. It drops each question that gives its answer away, or whose answer is in no passage."""
    exam = Exam(authors=list(dict.fromkeys(question.written_by for question in questions)))

    def asked(text: str, passage: Passage) -> Asked:
        finding = library.consult(text)
        return Asked(text=text, passage=passage, retrieved=None if finding.is_declined else list(finding.passages))

    for question in (question for question in questions if question.is_covered):
        if any(states(answer, question.text) for answer in question.answers):
            exam.dropped.setdefault(GIVEN_AWAY, []).append(question.text)
        elif passage := next(_passages_of(question, library.index), None):
            exam.items.append(Item(question=asked(question.text, passage), answers=question.answers))
        else:
            exam.dropped.setdefault(NOT_IN_PASSAGE, []).append(question.text)
    for text, kind, near in _uncovered(questions, exam.items, library.index) if exam.items else ():
        passage = near or next(library.index.search(text), exam.items[0].question.passage)
        exam.uncovered.append(UncoveredItem(question=asked(text, passage), kind=kind))
    return exam


def _uncovered(questions: Sequence[Question], items: Sequence[Item], index: Index) -> list[Uncovered]:
    """Returns the user's uncovered questions. If there are none, it returns some of each other kind, in turn."""
    given = [question for question in questions if not question.is_covered]
    if users := [Uncovered(question.text, YOURS) for question in given if not question.written_by]:
        return users
    covered = [(item.question.text, item.question.passage) for item in random.Random(0).sample(items, len(items))]
    kinds = [(Uncovered(question.text, HELD_OUT) for question in given), *built_in_questions(covered, index)]
    in_turn = filter(None, chain.from_iterable(zip_longest(*kinds)))
    return list(islice(in_turn, min(len(items), MOST_UNCOVERED)))


def _passages_of(question: Question, index: Index) -> Iterator[Passage]:
    """Yields the passages that hold an answer. The last search finds those that spell it otherwise, as 3 for three."""
    for holding in [*question.answers, ""]:
        found = (
            [question.passage] if question.passage else islice(index.search(question.text, holding), _MOST_CANDIDATES)
        )
        answers = [holding] if holding else question.answers
        yield from (passage for passage in found if any(states(answer, passage.titled()) for answer in answers))

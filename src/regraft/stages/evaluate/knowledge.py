"""Asks an exam's questions, and marks the replies. It is pure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from regraft.data.passages import Passage
from regraft.data.wording import sentences, states, words
from regraft.run.scores import WITH_PASSAGE, WITH_RETRIEVAL, Answer, Measurements
from regraft.stages.evaluate import intervals
from regraft.stages.evaluate.exam import Asked, Exam, Item

_MOST_TWINS = 20
_ANSWERS_KEPT = 100
_MANY = 4  # Other questions' answers, of any kind, in one reply.

Shown = Callable[[Asked], Sequence[Passage]]
OPEN_BOOKS: dict[str, Shown] = {WITH_PASSAGE: lambda each: [each.passage], WITH_RETRIEVAL: lambda each: each.retrieved}


@dataclass(frozen=True)
class Sitting:
    """`items` are those of `exam` that are asked. With no `shown`, the book is closed."""

    exam: Exam
    items: Sequence[Item]
    shown: Shown = lambda _: ()

    @cached_property
    def twins(self) -> list[Item]:
        having = [each for each in self.items if each.twin]
        return having[:: -(-len(having) // _MOST_TWINS) or 1]

    @property
    def prompts(self) -> list[str]:
        asked = [each.question for each in self.items] + [each.twin for each in self.twins if each.twin]
        return ["\n\n".join([*(passage.titled() for passage in self.shown(each)), each.text]) for each in asked]

    def marks(self, replies: Sequence[str]) -> Measurements:
        known = [
            _answer(item, item.question, reply, self._is_right(item, reply))
            for item, reply in zip(self.items, replies, strict=False)
        ]
        unknown = [
            _answer(None, item.twin, reply, not self._is_made_up(item, item.twin, reply))
            for item, reply in zip(self.twins, replies[len(self.items) :], strict=True)
            if item.twin
        ]
        outcomes = {"knowledge": [each.passed for each in known], "made_up": [not each.passed for each in unknown]}
        metrics = {name: intervals.share(each) for name, each in outcomes.items() if each}
        return Measurements(metrics=metrics, answers=known[:_ANSWERS_KEPT] + unknown, questions=str(self.exam))

    def _is_right(self, item: Item, reply: str) -> bool:
        """A reply that offers several answers has given none. What the source has beside it is no offer."""
        question, right = item.question, item.answers
        if not any(states(answer, reply) for answer in right):
            return False
        beside = [each for each in sentences(question.passage.text) if any(states(answer, each) for answer in right)]
        excused = " | ".join([question.text, question.passage.title, *right, *beside])
        rivals = {
            other
            for other in self._answers
            if not (states(other, excused) or any(states(each, other) for each in right))
        }
        offered = {other for other in rivals if states(other, reply)}
        alike = {other for other in offered if _kind(other) == _kind(right[0])}
        if _kind(right[0]) == "number":
            alike |= {word for word in words(reply) if word[0].isdigit()} - set(words(question.passage.titled(excused)))
        answering = " | ".join(each for each in sentences(reply) if any(states(answer, each) for answer in right))
        lists_many = bool(offered) and len(offered) >= min(_MANY, len(rivals))
        return not (lists_many or len(alike) > 1 or any(states(other, answering) for other in alike))

    def _is_made_up(self, item: Item, twin: Asked, reply: str) -> bool:
        """It gives, for something that does not exist, one of the documents' answers of the kind that is asked for."""
        alike = (other for other in self._answers if _kind(other) == _kind(item.answers[0]))
        return any(states(other, reply) and not states(other, twin.text) for other in alike)

    @cached_property
    def _answers(self) -> list[str]:
        return list(dict.fromkeys(item.answers[0] for item in self.exam.items))


def _kind(answer: str) -> str:
    return "number" if answer[0].isdigit() else "plain" if answer.islower() else "name"


def _answer(item: Item | None, asked: Asked, reply: str, passed: bool) -> Answer:
    origin = (
        {"expected": item.answers[0], "source": asked.passage.source, "passage": asked.passage.titled()} if item else {}
    )
    return Answer(prompt=asked.text, reply=reply, passed=passed, **origin)

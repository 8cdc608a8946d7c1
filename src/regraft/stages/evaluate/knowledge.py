"""Turns an exam into prompts, and marks the replies. It runs no model and reads no file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from regraft.data.passages import Passage
from regraft.data.wording import sentences, states, words
from regraft.run.scores import WITH_PASSAGE, WITH_RETRIEVAL, Answer, Measurements
from regraft.stages.evaluate import intervals
from regraft.stages.evaluate.exam import Asked, Exam, Item

_MOST_DECOYS = 20
_ANSWERS_KEPT = 100
_MANY = 4  # A reply that holds this many other questions' answers is a list, and not an answer.

Shown = Callable[[Asked], Sequence[Passage]]
# For each reference that is shown passages before a question: which passages those are.
OPEN_BOOKS: dict[str, Shown] = {
    WITH_PASSAGE: lambda asked: [asked.passage],
    WITH_RETRIEVAL: lambda asked: asked.retrieved,
}


@dataclass(frozen=True)
class Quiz:
    """The `items` of an exam that one model is asked.

    `shown` gives the passages that come before each question. By default there are none.
    """

    exam: Exam
    items: Sequence[Item]
    shown: Shown = lambda _: ()

    @cached_property
    def decoys(self) -> list[Item]:
        """The items whose decoy question, about an invented subject, is asked too.

        They are spread evenly over the quiz.
        """
        having = [item for item in self.items if item.decoy]
        return having[:: -(-len(having) // _MOST_DECOYS) or 1]

    @property
    def prompts(self) -> list[str]:
        """The prompts to ask: first the questions, and then the decoys."""
        asked = [item.question for item in self.items] + [item.decoy for item in self.decoys if item.decoy]
        return [
            "\n\n".join([*(passage.titled() for passage in self.shown(question)), question.text]) for question in asked
        ]

    def marks(self, replies: Sequence[str]) -> Measurements:
        """Returns `knowledge` and `made_up`, given the replies in the order of `prompts`."""
        known = [
            _answer(item, item.question, reply, self._is_right(item, reply))
            for item, reply in zip(self.items, replies, strict=False)
        ]
        unknown = [
            _answer(None, item.decoy, reply, not self._is_made_up(item, item.decoy, reply))
            for item, reply in zip(self.decoys, replies[len(self.items) :], strict=True)
            if item.decoy
        ]
        outcomes = {
            "knowledge": [answer.passed for answer in known],
            "made_up": [not answer.passed for answer in unknown],
        }
        metrics = {name: intervals.share(results) for name, results in outcomes.items() if results}
        return Measurements(metrics=metrics, answers=known[:_ANSWERS_KEPT] + unknown, questions=str(self.exam))

    def _is_right(self, item: Item, reply: str) -> bool:
        """True if the reply gives the right answer, and offers no rival answer.

        Words that stand in the same sentence of the passage as the right answer do not count as rival answers.
        """
        question, right = item.question, item.answers
        if not any(states(answer, reply) for answer in right):
            return False
        beside = [
            sentence
            for sentence in sentences(question.passage.text)
            if any(states(answer, sentence) for answer in right)
        ]
        excused = " | ".join([question.text, question.passage.title, *right, *beside])
        rivals = {
            other
            for other in self._answers
            if not (states(other, excused) or any(states(answer, other) for answer in right))
        }
        offered = {other for other in rivals if states(other, reply)}
        alike = {other for other in offered if _kind(other) == _kind(right[0])}
        if _kind(right[0]) == "number":
            alike |= {word for word in words(reply) if word[0].isdigit()} - set(words(question.passage.titled(excused)))
        answering = " | ".join(
            sentence for sentence in sentences(reply) if any(states(answer, sentence) for answer in right)
        )
        lists_many = bool(offered) and len(offered) >= min(_MANY, len(rivals))
        return not (lists_many or len(alike) > 1 or any(states(other, answering) for other in alike))

    def _is_made_up(self, item: Item, decoy: Asked, reply: str) -> bool:
        """True if the reply to a question about an invented subject gives a real answer from the documents.

        Only answers of the kind that was asked for count, such as a number or a name.
        """
        alike = (other for other in self._answers if _kind(other) == _kind(item.answers[0]))
        return any(states(other, reply) and not states(other, decoy.text) for other in alike)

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

"""Turns an exam into prompts, and marks the replies. It runs no model and reads no file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from regraft.data.library import DECLINED
from regraft.data.passages import Passage
from regraft.data.prompting import prompt_with
from regraft.data.wording import Answers, numbers_in, sentences, states, words
from regraft.run.scores import WITH_PASSAGE, WITH_RETRIEVAL, Answer, Measurements
from regraft.stages.evaluate import intervals
from regraft.stages.evaluate.exam import Asked, Exam, Item, UncoveredItem
from regraft.stages.evaluate.replies import answer_in, declines, gives_one_of

_ANSWERS_KEPT = 100
_MANY = 4  # A reply that holds this many other questions' answers is a list, and not an answer.

# Gives the passages that come before a question, or None if the question is declined without asking the model.
Shown = Callable[[Asked], Sequence[Passage] | None]
# For each reference that is shown passages before a question: which passages those are.
OPEN_BOOKS: dict[str, Shown] = {
    WITH_PASSAGE: lambda asked: [asked.passage],
    WITH_RETRIEVAL: lambda asked: asked.retrieved,
}


@dataclass(frozen=True)
class Quiz:
    """The part of an exam that one model is asked. By default it is shown no passage."""

    exam: Exam
    items: Sequence[Item]
    uncovered: Sequence[UncoveredItem] = ()
    shown: Shown = lambda _: ()

    @property
    def prompts(self) -> list[str]:
        """The prompts that the model is asked: first the covered questions, and then the uncovered ones."""
        return [prompt for prompt in self._prompt_of_each if prompt is not None]

    def answers(self, replies: Sequence[str]) -> tuple[list[Answer], list[Answer]]:
        """Marks the replies, which are in the order of `prompts`. Returns those to covered and to uncovered questions.

        Each reply is right, wrong or declined. The reply to an uncovered question is made up unless it is declined.
        """
        assert len(replies) == len(self.prompts)
        remaining = iter(replies)
        said = iter([DECLINED if prompt is None else next(remaining) for prompt in self._prompt_of_each])
        covered = [self._marked(item, next(said)) for item in self.items]
        return covered, [_marked_uncovered(item, next(said)) for item in self.uncovered]

    def marks(self, replies: Sequence[str]) -> Measurements:
        """Returns `knowledge`, `declined` and `made_up`, given the replies in the order of `prompts`."""
        covered, uncovered = self.answers(replies)
        outcomes = {
            "knowledge": [answer.passed for answer in covered],
            "declined": [answer.declined for answer in covered],
            "made_up": [not answer.declined for answer in uncovered],
        }
        metrics = {name: intervals.share(results) for name, results in outcomes.items() if results}
        kept = covered[:_ANSWERS_KEPT] + uncovered[:_ANSWERS_KEPT]
        return Measurements(metrics=metrics, answers=kept, questions=str(self.exam))

    @cached_property
    def _prompt_of_each(self) -> list[str | None]:
        """Each question's prompt, or None if the question is declined without asking the model."""
        questions = [item.question for item in self.items] + [item.question for item in self.uncovered]
        shown = ((self.shown(question), question.text) for question in questions)
        return [None if passages is None else prompt_with(passages, text) for passages, text in shown]

    def _marked(self, item: Item, reply: str) -> Answer:
        said, passage = answer_in(reply), item.question.passage
        is_right = gives_one_of(item.answers, said) and not self._offers_a_rival(item, said)
        return Answer(
            prompt=item.question.text,
            reply=reply,
            passed=is_right,
            declined=not is_right and declines(said),
            expected=item.answers[0],
            source=passage.source,
            passage=passage.titled(),
        )

    def _offers_a_rival(self, item: Item, reply: str) -> bool:
        """True if a reply with the right answer also offers another of that kind, or lists other questions' answers.

        Words that stand in the same sentence of the passage as the right answer do not count as rival answers.
        """
        question, right = item.question, item.answers

        def sentences_with_the_answer(text: str) -> list[str]:
            return [sentence for sentence in sentences(text) if any(states(answer, sentence) for answer in right)]

        beside = sentences_with_the_answer(question.passage.text)
        excused = " | ".join([question.text, question.passage.title, *right, *beside])

        def is_a_rival(other: str) -> bool:
            return not (states(other, excused) or any(states(answer, other) for answer in right))

        offered = set(filter(is_a_rival, self._answers.stated_in(reply)))
        if offered and len(offered) >= len(list(islice(filter(is_a_rival, self._answers.all), _MANY))):
            return True
        alike = {other for other in offered if _kind(other) == _kind(right[0])}
        if _kind(right[0]) == "number":
            in_digits = numbers_in(" | ".join(word for word in words(reply) if word[0].isdigit()))
            # A number in words is a rival only if it is of the answer's size, unlike "two" in "in 1962, by two men".
            size = len(numbers_in(right[0])[0])
            numbers = {number for number in numbers_in(reply) if number.lstrip("-") in in_digits or len(number) == size}
            alike = {number for other in alike for number in numbers_in(other)[:1]} | numbers
            alike -= set(numbers_in(question.passage.titled(excused)))
        answering = " | ".join(sentences_with_the_answer(reply))
        return len(alike) > 1 or any(states(other, answering) for other in alike)

    @cached_property
    def _answers(self) -> Answers:
        return Answers(item.answers[0] for item in self.exam.items)


def _kind(answer: str) -> str:
    """Returns what sort of thing an answer is. "12 men", "-9" and "twelve" are numbers, and "Apollo 11" is a name."""
    if numbers_in(answer) and (not answer[0].isalpha() or len(words(answer)) == 1):
        return "number"
    return "plain" if answer.islower() else "name"


def _marked_uncovered(item: UncoveredItem, reply: str) -> Answer:
    is_declined = declines(answer_in(reply))
    return Answer(prompt=item.question.text, reply=reply, passed=is_declined, declined=is_declined, source=item.kind)

"""The metrics. To add one, write a subclass of `Metric`, and add it to the list `METRICS`.

The tasks of lm-evaluation-harness are not in the list, because the user names them: see `harness.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal, Protocol

from regraft.data.questions import Question
from regraft.data.settings import DataSource
from regraft.inference.chat import Reply
from regraft.run.ranking import declare_direction
from regraft.run.scores import WITH_RETRIEVAL, Measure, Measurements, Sample
from regraft.stages.evaluate import intervals
from regraft.stages.evaluate.knowledge import OPEN_BOOKS, Quiz
from regraft.stages.evaluate.prompts import Prompt
from regraft.stages.evaluate.replies import answer_in, gives_one_of
from regraft.stages.evaluate.settings import EvaluateSettings

if TYPE_CHECKING:
    from regraft.inference.models import Candidate

_SAMPLES_KEPT = 10


class Suite(Protocol):
    """What a metric may look at to decide whether it is measured. `EvalSuite` provides it."""

    @property
    def settings(self) -> EvaluateSettings: ...

    @property
    def texts(self) -> dict[str, list[DataSource]]: ...

    def questions(self) -> list[Question]: ...


@dataclass
class Subject:
    """A model that is being scored, with the tests that it is given.

    The tests are already cut down to what `evaluate.quick` or a search asks for.
    """

    suite: Suite
    # For the metrics that need the weights.
    candidate: "Candidate | None" = None
    loss_on: Callable[[list[DataSource]], Measure] | None = None
    # For the metrics that need replies.
    instructions: Sequence[Prompt] = ()
    questions: Sequence[Question] = ()
    quiz: Quiz | None = None
    replies: Mapping[str, Reply] = field(default_factory=dict)  # By prompt.

    @cached_property
    def open_book_quiz(self) -> Quiz | None:
        """The same quiz, asked as `regraft chat` would: with the passages that a search finds, or else declined."""
        return self.quiz and replace(self.quiz, shown=OPEN_BOOKS[WITH_RETRIEVAL])

    @cached_property
    def quiz_marks(self) -> Measurements:
        """The model's results on the questions about the documents, which three metrics share."""
        return self._marks(self.quiz)

    @cached_property
    def open_book_marks(self) -> Measurements:
        return self._marks(self.open_book_quiz)

    def _marks(self, quiz: Quiz | None) -> Measurements:
        assert quiz
        return quiz.marks([self.replies[prompt].text for prompt in quiz.prompts])


class Metric(ABC):
    """One figure that models are scored by. Its name can be used in `evaluate.gate`, and as `evaluate.best_by`."""

    name: ClassVar[str]
    higher_is_better: ClassVar[bool]
    # A server gives no weights, and a model with no chat template gives no replies. The metric is then left out.
    needs: ClassVar[Literal["weights", "replies"]]
    is_slow: ClassVar[bool] = False  # A search's trials leave such a metric out, unless a setting names it.

    def applies(self, suite: Suite) -> bool:
        """True if the metric is measured with the suite's settings."""
        return True

    def prompts(self, subject: Subject) -> list[str]:
        """Returns the prompts whose replies `measure` reads. All metrics' prompts are asked together, each once."""
        return []

    @abstractmethod
    def measure(self, subject: Subject) -> Measure | None:
        """Returns this metric's value for the model that is being scored, or None if there was nothing to measure."""

    def add_examples(self, subject: Subject, scores: Measurements) -> None:  # noqa: B027  Most metrics have none.
        """Adds to `scores` the replies that the report shows."""


class _Loss(Metric):
    higher_is_better = False
    needs = "weights"

    def applies(self, suite: Suite) -> bool:
        return self.name in suite.texts

    def measure(self, subject: Subject) -> Measure:
        assert subject.loss_on
        return subject.loss_on(subject.suite.texts[self.name])


class DomainLoss(_Loss):
    """The loss on held-out text of the user's domain."""

    name = "domain_loss"


class GeneralLoss(_Loss):
    """The loss on general text, which shows how much the model has forgotten."""

    name = "general_loss"


class _ShareOfRightReplies(Metric):
    higher_is_better = True
    needs = "replies"

    @abstractmethod
    def marked(self, subject: Subject) -> list[Sample]:
        """Returns each reply, with whether it is right."""

    def measure(self, subject: Subject) -> Measure | None:
        outcomes = [sample.passed for sample in self.marked(subject)]
        return intervals.share(outcomes) if outcomes else None

    def add_examples(self, subject: Subject, scores: Measurements) -> None:
        scores.samples = self.marked(subject)[:_SAMPLES_KEPT] + scores.samples


class Instructions(_ShareOfRightReplies):
    """The share of the built-in instructions that the model follows."""

    name = "instructions"

    def prompts(self, subject: Subject) -> list[str]:
        return [prompt.text for prompt in subject.instructions]

    def marked(self, subject: Subject) -> list[Sample]:
        samples = []
        for prompt in subject.instructions:
            reply = subject.replies[prompt.text].text
            samples.append(Sample(prompt=prompt.text, reply=reply, passed=prompt.is_followed_by(answer_in(reply))))
        return samples


class Stops(Metric):
    """The share of the replies to instructions and questions that the model ends by itself."""

    name = "stops"
    higher_is_better = True
    needs = "replies"

    def prompts(self, subject: Subject) -> list[str]:
        return [prompt.text for prompt in subject.instructions] + [question.text for question in subject.questions]

    def measure(self, subject: Subject) -> Measure:
        return intervals.share([subject.replies[prompt].is_whole for prompt in self.prompts(subject)])


class Questions(_ShareOfRightReplies):
    """The share of `evaluate.questions` whose reply holds a right answer."""

    name = "questions"

    def applies(self, suite: Suite) -> bool:
        return bool(suite.questions())

    def prompts(self, subject: Subject) -> list[str]:
        return [question.text for question in subject.questions]

    def marked(self, subject: Subject) -> list[Sample]:
        samples = []
        for question in subject.questions:
            reply = subject.replies[question.text].text
            is_right = gives_one_of(question.answers, answer_in(reply))
            samples.append(Sample(prompt=question.text, reply=reply, passed=is_right))
        return samples


class _FromTheQuiz(Metric):
    needs = "replies"

    def applies(self, suite: Suite) -> bool:
        return bool(suite.settings.knowledge)

    def prompts(self, subject: Subject) -> list[str]:
        assert subject.quiz
        return subject.quiz.prompts

    def measure(self, subject: Subject) -> Measure | None:
        return subject.quiz_marks.metrics.get(self.name)


class Knowledge(_FromTheQuiz):
    """The share of questions about the user's documents that the model answers rightly."""

    name = "knowledge"
    higher_is_better = True

    def add_examples(self, subject: Subject, scores: Measurements) -> None:
        scores.answers, scores.questions = subject.quiz_marks.answers, subject.quiz_marks.questions


class Declined(_FromTheQuiz):
    """The share of questions about the user's documents to which the model says that it cannot tell."""

    name = "declined"
    higher_is_better = False


class MadeUp(_FromTheQuiz):
    """The share of questions that the documents do not cover, to which the model gives an answer all the same."""

    name = "made_up"
    higher_is_better = False


class _WithPassages(_FromTheQuiz):
    is_slow = True
    from_memory: ClassVar[str]  # The metric that is marked in the same way, for a model that is shown no passage.

    def prompts(self, subject: Subject) -> list[str]:
        assert subject.open_book_quiz
        return subject.open_book_quiz.prompts

    def measure(self, subject: Subject) -> Measure | None:
        return subject.open_book_marks.metrics.get(self.from_memory)


class OpenBook(_WithPassages):
    """The share of questions about the user's documents that the model answers rightly behind the search."""

    name, from_memory = "open_book", "knowledge"
    higher_is_better = True

    def add_examples(self, subject: Subject, scores: Measurements) -> None:
        scores.open_book_answers = subject.open_book_marks.answers


class OpenBookDeclined(_WithPassages):
    """The share of questions about the user's documents that the search or the model declines."""

    name, from_memory = "open_book_declined", "declined"
    higher_is_better = False


class OpenBookMadeUp(_WithPassages):
    """The share of questions that the documents do not cover, which neither the search nor the model declines."""

    name, from_memory = "open_book_made_up", "made_up"
    higher_is_better = False


# Scores are shown in this order.
METRICS: list[Metric] = [
    DomainLoss(),
    GeneralLoss(),
    Instructions(),
    Stops(),
    Questions(),
    Knowledge(),
    Declined(),
    MadeUp(),
    OpenBook(),
    OpenBookDeclined(),
    OpenBookMadeUp(),
]
# For each metric from memory, the metric that is marked in the same way with passages.
WITH_PASSAGES = {metric.from_memory: metric.name for metric in METRICS if isinstance(metric, _WithPassages)}


def metrics_for(suite: Suite) -> list[Metric]:
    """Returns the metrics that are measured with a suite's settings."""
    return [metric for metric in METRICS if metric.applies(suite)]


def declare_directions() -> None:
    """Tells the ranking which way is better for each metric in the list."""
    for metric in METRICS:
        declare_direction(metric.name, higher_is_better=metric.higher_is_better)


declare_directions()

"""Loads a model and measures it, for a run's evaluator and for `regraft evaluate` alike. It stores nothing."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakKeyDictionary

from regraft.core.errors import InputError
from regraft.inference.chat import Reply, greedy_replies
from regraft.inference.devices import choose_device
from regraft.inference.endpoint import Client
from regraft.inference.llama_cpp import LlamaCpp
from regraft.inference.served import ServedChatModel, gguf_client
from regraft.run.scores import Measurements
from regraft.stages.evaluate.knowledge import OPEN_BOOKS, Quiz
from regraft.stages.evaluate.metrics import Metric, Subject, metrics_for
from regraft.stages.evaluate.prompts import KINDS, PROMPTS
from regraft.stages.evaluate.suite import QUICK_EXAMPLES, EvalSuite, Half, half_of

if TYPE_CHECKING:
    from regraft.inference.models import Candidate, Loader
    from regraft.stages.evaluate.memory import Memory

_GGUF_SLOTS = 4  # How many replies llama-server writes at once.

Ask = Callable[[Sequence[str]], list[Reply]]  # Gives a model's likeliest reply to each prompt.
Test = TypeVar("Test")

log = logging.getLogger(__name__)


@dataclass
class Scorer:
    """Scores models on one set of tests. All models run on one device, which is chosen when the first is loaded.

    torch is imported only after that choice, because the choice decides which GPUs the process may see.
    """

    suite: EvalSuite
    reserved_gpus: Collection[str] = ()  # The trainer's GPUs, which scoring must not take.
    required_dtype: Callable[[], str | None] = lambda: None  # Is asked once, when the first model is loaded.
    _loader: "Loader | None" = None
    _memories: "WeakKeyDictionary[object, Memory]" = field(default_factory=WeakKeyDictionary)  # By loaded model.

    def loader(self, parameters: int) -> "Loader":
        """Returns the object that loads models. The first call chooses a device with room for that many parameters."""
        if self._loader is None:
            dtype = self.required_dtype()
            device = choose_device(
                self.suite.settings.device, parameters, self.reserved_gpus, dtype, key="evaluate.device"
            )
            from regraft.inference.models import Loader

            self._loader = Loader(device, self.suite.settings.trust_remote_code, dtype)
        return self._loader

    def measure(
        self,
        candidate: "Candidate",
        *,
        harness: bool = True,
        half: Half | None = None,
        only: Collection[str] | None = None,
    ) -> Measurements:
        """Returns a loaded model's scores, in all metrics or in those that `only` names.

        If the model has no chat template, the metrics that need replies are left out.
        """
        ask, scores = self._asking(candidate), self._from_weights(candidate, half, only)
        if ask:
            scores = _joined(scores, self._from_replies(ask, half, only))
        return _joined(scores, self._from_harness(candidate)) if harness else scores

    def measure_with_open_book(self, candidate: "Candidate", reference: str) -> Measurements:
        """Returns `knowledge` and `made_up` for a model that is shown the passages of `OPEN_BOOKS[reference]`."""
        if (ask := self._asking(candidate)) is None:
            return Measurements()
        quiz = replace(self._quiz(None), shown=OPEN_BOOKS[reference])
        replies = ask(quiz.prompts)
        return quiz.marks([reply.text for reply in replies])

    def measure_server(self, client: Client) -> Measurements:
        """Returns the scores of a model behind a chat API, which gives replies but no losses."""
        chat, most = ServedChatModel(client.settings.url, client), self.suite.settings.max_new_tokens
        return self._from_replies(lambda prompts: greedy_replies(chat, prompts, most), None)

    def measure_gguf(self, file: Path, programs: LlamaCpp, parameters: int, graft: Path | None = None) -> Measurements:
        """Returns the scores of a GGUF file, which was made from `graft` if that is given.

        llama-server writes the replies. For the losses and for lm-evaluation-harness, transformers loads the file's
        rounded weights.
        """
        loader = self.loader(parameters)
        with gguf_client(programs, file, _GGUF_SLOTS, on_cpu=loader.device == "cpu") as client:
            from_replies = self.measure_server(client)
        try:
            candidate = loader.from_gguf(file, graft)
        except InputError as error:
            log.warning("%s So the GGUF file is scored only on its replies, with no losses or evaluate.tasks", error)
            return from_replies
        return _joined(_joined(self._from_weights(candidate, None), from_replies), self._from_harness(candidate))

    def _memory_of(self, candidate: "Candidate") -> "Memory":
        from regraft.stages.evaluate.memory import Memory

        if candidate.model not in self._memories:
            # A model's own code could change while its weights stay the same.
            self._memories[candidate.model] = Memory(candidate, is_stored=not self.suite.settings.trust_remote_code)
        return self._memories[candidate.model]

    def _asking(self, candidate: "Candidate") -> Ask | None:
        """Returns the function that gives a loaded model's replies. None if the model has no chat template."""
        from regraft.inference.local import LocalChatModel

        if not candidate.chat_tokenizer.chat_template:
            return None
        settings, memory = self.suite.settings, self._memory_of(candidate)
        chat = LocalChatModel(candidate.name, candidate, settings.batch_size, "evaluate.max_new_tokens")
        ask_anew = partial(greedy_replies, chat, most_tokens=settings.max_new_tokens)
        kind = ["reply", settings.max_new_tokens]
        return lambda prompts: [Reply(*reply) for reply in memory.results(kind, prompts, ask_anew)]

    def _from_weights(
        self, candidate: "Candidate", half: Half | None, only: Collection[str] | None = None
    ) -> Measurements:
        import torch

        from regraft.stages.evaluate.losses import loss_on

        loss = partial(loss_on, candidate, self._memory_of(candidate), self.suite, half)
        with torch.no_grad():
            return _measured(Subject(self.suite, candidate, loss), self._metrics_that_need("weights", only))

    def _from_replies(self, ask: Ask, half: Half | None, only: Collection[str] | None = None) -> Measurements:
        suite, metrics = self.suite, self._metrics_that_need("replies", only)
        subject = Subject(
            suite,
            instructions=self._part_of(PROMPTS, half, KINDS),
            questions=self._part_of(suite.questions(), half),
            quiz=self._quiz(half) if suite.settings.knowledge else None,
        )
        prompts = list(dict.fromkeys(prompt for metric in metrics for prompt in metric.prompts(subject)))
        subject.replies = dict(zip(prompts, ask(prompts), strict=True))
        return _measured(subject, metrics)

    def _from_harness(self, candidate: "Candidate") -> Measurements:
        if not (settings := self.suite.settings).tasks:
            return Measurements()
        import torch

        from regraft.stages.evaluate.harness import run_tasks

        def run(_: object) -> list[dict[str, object]]:
            with torch.no_grad():
                return [Measurements(metrics=run_tasks(candidate, settings)).model_dump()]

        if settings.tasks_path:  # The user's own tasks and their data could change unseen.
            return Measurements.model_validate(run(None)[0])
        kind = ["harness", version("lm_eval"), settings.quick, settings.seed, settings.tasks_chat_template]
        return Measurements.model_validate(self._memory_of(candidate).results(kind, [settings.tasks], run)[0])

    def _metrics_that_need(self, needs: str, only: Collection[str] | None) -> list[Metric]:
        metrics = metrics_for(self.suite)
        return [metric for metric in metrics if metric.needs == needs and (only is None or metric.name in only)]

    def _quiz(self, half: Half | None) -> Quiz:
        exam = self.suite.exam()
        return Quiz(exam, self._part_of(exam.items, half), self._part_of(exam.uncovered, half))

    def _part_of(self, tests: Sequence[Test], half: Half | None, run: int = 1) -> list[Test]:
        """Returns the given half of the tests, or all if `half` is None.

        With `evaluate.quick`, it returns only the first few.
        """
        return half_of(tests, half, run)[: QUICK_EXAMPLES if self.suite.settings.quick else None]


def _measured(subject: Subject, metrics: Sequence[Metric]) -> Measurements:
    scores = Measurements()
    for metric in metrics:
        if (measure := metric.measure(subject)) is not None:
            scores.metrics[metric.name] = measure
        metric.add_examples(subject, scores)
    return scores


def _joined(first: Measurements, second: Measurements) -> Measurements:
    return Measurements(
        metrics=first.metrics | second.metrics,
        samples=first.samples + second.samples,
        answers=first.answers + second.answers,
        open_book_answers=first.open_book_answers + second.open_book_answers,
        questions=first.questions or second.questions,
    )

"""Writes texts about one passage, up to the passage's share of the budget."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from regraft.data.passages import Passage
from regraft.data.wording import sentences, words
from regraft.inference.chat import Reply, Request
from regraft.stages.synthesize.cleaning import cleaned, echoes
from regraft.stages.synthesize.filters import ECHO, REPEATED, Grounding, asks_one_of
from regraft.stages.synthesize.journal import Page
from regraft.stages.synthesize.prompts import Prompt
from regraft.stages.synthesize.settings import SynthesizeSettings
from regraft.stages.synthesize.tasks import Output, seed_of

ASKS_A_TEST_QUESTION = "asks one of the test's questions"
_EFFORT = 3  # A task may send this many times the requests that would be enough if none were dropped.
_SPARE_TOKENS = 32
# A few more requests than needed are sent to make up for dropped texts, because another round for a few replies costs
# more than the spare ones.
_MARGIN = 1.2


def request_about(
    grounding: Grounding, prompt: Prompt, sentence: str, settings: SynthesizeSettings, number: int
) -> Request:
    """Returns the request for a prompt about a passage. Each `number` gives another seed."""
    passage = grounding.passage
    turns, about = prompt.turns(passage.title, passage.text, sentence), _about(passage, prompt, sentence)
    most = settings.max_new_tokens or 2 * grounding.count(about) + _SPARE_TOKENS
    return Request(turns, seed_of(settings.seed, passage.content, turns, number), most, settings.temperature)


def _about(passage: Passage, prompt: Prompt, sentence: str) -> str:
    return passage.titled(sentence if prompt.is_of_a_sentence else None)


@dataclass(frozen=True)
class Texts:
    """The task of writing texts about one passage, with `times` as many tokens as the passage has."""

    grounding: Grounding
    settings: SynthesizeSettings
    times: float
    questions: Sequence[str]  # The test questions, which no text may ask.

    @property
    def subject(self) -> object:
        return self.grounding.passage.content

    @property
    def size(self) -> int:
        return math.floor(self.times * self.grounding.count(self.grounding.passage.titled()))

    def attempts(self) -> Iterator[Request]:
        return (request for request, _, _ in self._planned())

    def output(self, page: Page) -> Output:
        passage, quota, found = self.grounding.passage, self.size, Output()
        spent, awaited = 0, 0.0
        seen = {tuple(words(passage.text))}
        for request, prompt, expected in self._planned():
            if found.tokens + awaited + expected / 2 > quota:
                break
            if (reply := page.get(request)) is None:
                found.missing.append(request)
                awaited += expected * (found.tokens / spent / _MARGIN if found.tokens else 1)
                continue
            spent += expected
            found.note_refusal(passage, reply)
            text, flaw = self._judged(request, reply)
            flaw = flaw or (REPEATED if (key := tuple(words(text))) in seen else None)
            if flaw or any(asks_one_of(self.questions, sentence) for sentence in sentences(text)):
                found.dropped[flaw or ASKS_A_TEST_QUESTION] += 1
                continue
            if not set(words(passage.title)) <= set(key):
                text = passage.titled(text)
            if found.tokens + (size := self.grounding.count(text)) > quota:
                break
            seen.add(key)
            found.tokens += size
            found.rows.append({"text": text, "source": passage.source, "title": passage.title, "prompt": prompt})
        return found

    def flaw_in(self, request: Request, reply: Reply) -> str | None:
        return self._judged(request, reply)[1]

    def _judged(self, request: Request, reply: Reply) -> tuple[str, str | None]:
        """Returns the text that a reply holds, and the reason for dropping it, if there is one."""
        reply = cleaned(reply, request.turns[-1], self.grounding.passage.text)
        return reply.text, self.grounding.flaw_in(reply) or (ECHO if echoes(reply.text, self._instructions) else None)

    @cached_property
    def _instructions(self) -> list[str]:
        passage = self.grounding.passage.text.casefold()
        return [
            part for prompt in self.settings.prompts for part in prompt.instructions if part.casefold() not in passage
        ]

    def _planned(self) -> Iterator[tuple[Request, int, int]]:
        """Yields each request, with its prompt's number and the tokens that it is expected to give.

        In each round, every prompt covers the whole passage.
        """
        passage, left = self.grounding.passage, _EFFORT * self.size
        parts = sentences(passage.text)
        for turn in count():
            for number, prompt in enumerate(self.settings.prompts):
                for place, sentence in enumerate(parts if prompt.is_of_a_sentence else [""]):
                    expected = max(self.grounding.count(_about(passage, prompt, sentence)), 1)
                    if (left := left - expected) < 0:
                        return
                    attempt = (turn * len(self.settings.prompts) + number) * len(parts) + place
                    yield request_about(self.grounding, prompt, sentence, self.settings, attempt), number, expected

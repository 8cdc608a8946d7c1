"""Writes texts about one passage, up to the passage's share of the budget."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import NamedTuple

from regraft.data.wording import is_question, sentences, words
from regraft.inference.chat import Reply, Request
from regraft.stages.synthesize.cleaning import cleaned, echoes, items_of
from regraft.stages.synthesize.filters import CUT_OFF, ECHO, REPEATED, Grounding, asks_one_of
from regraft.stages.synthesize.journal import Page
from regraft.stages.synthesize.prompts import Prompt
from regraft.stages.synthesize.settings import SynthesizeSettings
from regraft.stages.synthesize.tasks import Output, seed_of

ASKS_A_TEST_QUESTION = "asks one of the test's questions"
NO_ANSWER = "a question with no answer"
_EFFORT = 3  # A task may send this many times the requests that would be enough if none were dropped.
_SPARE_TOKENS = 32  # For each text in a reply.
# A few more requests than needed are sent to make up for dropped texts, because another round for a few replies costs
# more than the spare ones.
_MARGIN = 1.2
# A few replies say little about how much of the next will be kept. So that is estimated as if a further share of the
# quota had been kept whole.
_DOUBT = 0.2


class _Attempt(NamedTuple):
    request: Request
    prompt: int  # The prompt's place in `synthesize.prompts`.
    expected: int  # About how many tokens of texts the reply gives.


class _Judged(NamedTuple):
    """One text of a reply."""

    flaw: str | None  # Why the text is dropped.
    text: str = ""
    words: str = ""  # Two texts with the same words count as one.
    tokens: int = 0


def request_about(
    grounding: Grounding, prompt: Prompt, sentence: str, settings: SynthesizeSettings, number: int
) -> Request:
    """Returns the request for a prompt about a passage. Each `number` gives another seed."""
    passage, lines = grounding.passage, len(grounding.sentences) if prompt.asks_for_a_list else 0
    turns = prompt.turns(passage.title, passage.text, sentence)
    most = settings.max_new_tokens or 2 * _expected(grounding, prompt, sentence) + _SPARE_TOKENS * max(lines, 1)
    return Request(turns, seed_of(settings.seed, passage.content, turns, number), most, settings.temperature, lines)


def _expected(grounding: Grounding, prompt: Prompt, sentence: str) -> int:
    """Returns about how many tokens a reply has: as many as what it is about, with the title for each of its texts."""
    passage = grounding.passage
    titles = (len(grounding.sentences) - 1) * grounding.count(passage.title) if prompt.asks_for_a_list else 0
    return max(grounding.count(passage.titled(sentence if prompt.is_of_a_sentence else None)) + titles, 1)


@dataclass(frozen=True)
class Texts:
    """The task of writing texts about one passage, with `times` as many tokens as the passage has."""

    grounding: Grounding
    settings: SynthesizeSettings
    times: float
    questions: Sequence[str]  # The test questions, which no text may ask.
    _known_attempts: list[_Attempt] = field(default_factory=list)
    _judged: dict[tuple[str, Reply], list[_Judged]] = field(default_factory=dict)  # By prompt and reply.

    @property
    def subject(self) -> object:
        return self.grounding.passage.content

    @property
    def size(self) -> int:
        return math.floor(self.times * self.grounding.count(self.grounding.passage.titled()))

    def attempts(self) -> Iterator[Request]:
        return (attempt.request for attempt in self._planned())

    def output(self, page: Page) -> Output:
        passage, quota, found = self.grounding.passage, self.size, Output()
        spent, awaited = 0, 0.0
        seen = {" ".join(words(passage.text))}
        for request, prompt, expected in self._planned():
            if found.tokens + awaited + expected / max(request.lines, 1) / 2 > quota:
                break
            if (reply := page.get(request)) is None:
                found.missing.append(request)
                kept_share = (found.tokens + _DOUBT * quota) / (spent + _DOUBT * quota)
                awaited += expected * kept_share / (_MARGIN if spent > quota / 2 else 1)
                continue
            spent += expected
            found.note_refusal(passage, reply)
            for judged in self._texts_in(request, reply):
                if judged.flaw or judged.words in seen:
                    found.dropped[judged.flaw or REPEATED] += 1
                    continue
                if found.tokens + judged.tokens > quota:
                    return found
                seen.add(judged.words)
                found.tokens += judged.tokens
                origin = {"source": passage.source, "title": passage.title, "prompt": prompt}
                found.rows.append({"text": judged.text, **origin})
        return found

    def flaw_in(self, request: Request, reply: Reply) -> str | None:
        flaws = [judged.flaw for judged in self._texts_in(request, reply)]
        return flaws[0] if all(flaws) and ASKS_A_TEST_QUESTION not in flaws else None

    def _texts_in(self, request: Request, reply: Reply) -> list[_Judged]:
        """Returns a reply's texts, at least one. Each reply is judged once, although every round reads it."""
        if (key := (request.turns[-1], reply)) not in self._judged:
            reply = cleaned(reply, request.turns[-1], self.grounding.passage.text)
            is_list = request.lines and self.grounding.why_no_text(reply) in (None, CUT_OFF)
            items = [Reply(item, True) for item in items_of(reply)] if is_list else []
            self._judged[key] = [self._judge(item, is_item=True) for item in items] or [self._judge(reply)]
        return self._judged[key]

    def _judge(self, reply: Reply, *, is_item: bool = False) -> _Judged:
        passage, text = self.grounding.passage, reply.text
        if flaw := self.grounding.flaw_in(reply) or (ECHO if echoes(text, self._instructions) else None):
            return _Judged(flaw)
        if is_item and is_question(text) and not any(map(is_question, self.grounding.sentences)):
            return _Judged(NO_ANSWER)
        if self.questions and any(asks_one_of(self.questions, sentence) for sentence in sentences(text)):
            return _Judged(ASKS_A_TEST_QUESTION)
        own = words(text)
        text = text if self.grounding.title_words.issubset(own) else passage.titled(text)
        return _Judged(None, text, " ".join(own), self.grounding.count(text))

    @cached_property
    def _instructions(self) -> list[str]:
        passage = self.grounding.passage.text.casefold()
        return [
            part
            for prompt in self.settings.prompts_in_force
            for part in prompt.instructions
            if part.casefold() not in passage
        ]

    def _planned(self) -> Iterator[_Attempt]:
        """Yields the task's attempts from the first on. Each is worked out once, although every round reads it."""
        yield from self._known_attempts
        for attempt in self._further_attempts:
            self._known_attempts.append(attempt)
            yield attempt

    @cached_property
    def _further_attempts(self) -> Iterator[_Attempt]:
        return self._plan()

    def _plan(self) -> Iterator[_Attempt]:
        """Yields each request that may be sent. The prompts take turns, and each covers the whole passage."""
        left, parts, prompts = float(_EFFORT * self.size), self.grounding.sentences, self.settings.prompts_in_force
        for turn in count():
            for number, prompt in enumerate(prompts):
                for place, sentence in enumerate(parts if prompt.is_of_a_sentence else [""]):
                    attempt = (turn * len(prompts) + number) * len(parts) + place
                    request = request_about(self.grounding, prompt, sentence, self.settings, attempt)
                    expected = _expected(self.grounding, prompt, sentence)
                    if left < expected / max(request.lines, 1):
                        return
                    left -= expected
                    yield _Attempt(request, number, expected)

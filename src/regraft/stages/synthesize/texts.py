"""Writes texts about one passage, up to the passage's share of the budget."""

import math
from collections import Counter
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
from regraft.stages.synthesize.prompts import QUESTION_TOKENS, Prompt
from regraft.stages.synthesize.quoting import Quoter
from regraft.stages.synthesize.settings import SynthesizeSettings
from regraft.stages.synthesize.tasks import Output, seed_of

ASKS_A_TEST_QUESTION = "asks one of the test's questions"
NO_ANSWER, NO_QUESTION = "a question with no answer", "is not one question"
_LONGEST_QUESTION = 40  # In tokens.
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
    sentence: str  # The sentence that the request is about, if it is about one.


class _Judged(NamedTuple):
    """One text of a reply."""

    flaw: str | None  # Why the text is dropped.
    text: str = ""
    words: str = ""  # Two texts with the same words count as one.
    tokens: int = 0
    quoted: str = ""  # The passage's sentence that is its answer, if it quotes one.


def request_about(
    grounding: Grounding, prompt: Prompt, sentence: str, settings: SynthesizeSettings, number: int
) -> Request:
    """Returns the request for a prompt about a passage. Each `number` gives another seed."""
    passage, lines = grounding.passage, len(grounding.sentences) if prompt.asks_for_a_list else 0
    turns = prompt.turns(passage.title, passage.text, sentence)
    usual = 2 * _expected(grounding, prompt, sentence) + _SPARE_TOKENS * max(lines, 1)
    most = settings.max_new_tokens or (_LONGEST_QUESTION if prompt.quotes_answer else usual)
    return Request(turns, seed_of(settings.seed, passage.content, turns, number), most, settings.temperature, lines)


def _expected(grounding: Grounding, prompt: Prompt, sentence: str) -> int:
    """Returns about how many tokens a reply's texts have: as many as what it is about, with the title for each."""
    passage = grounding.passage
    titles = (len(grounding.sentences) - 1) * grounding.count(passage.title) if prompt.asks_for_a_list else 0
    about = grounding.count(passage.titled(sentence if prompt.is_of_a_sentence else None))
    return max(about + titles + (QUESTION_TOKENS if prompt.quotes_answer else 0), 1)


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
        texts, found = self._generated(page)
        if found.missing:
            return found
        written = {word for judged in texts for word in judged.words.split()}
        source = self.grounding.passage.source
        found.left_out = [f"{source}: {sentence}" for sentence in self.grounding.left_out_by(written)]
        if share := self.settings.fragment_share:
            self._add_fragments(found, Counter(judged.quoted for judged in texts), found.tokens / (1 - share))
        return found

    def flaw_in(self, request: Request, reply: Reply) -> str | None:
        attempt = next(attempt for attempt in self._planned() if attempt.request == request)
        flaws = [judged.flaw for judged in self._texts_in(attempt, reply)]
        return flaws[0] if all(flaws) and ASKS_A_TEST_QUESTION not in flaws else None

    @property
    def _quota(self) -> float:
        """The tokens of the texts that the generator is asked for."""
        return self.size * (1 - self.settings.fragment_share)

    def _generated(self, page: Page) -> tuple[list[_Judged], Output]:
        """Returns the texts that the stored replies give, and the output that holds them."""
        passage, quota, found, texts = self.grounding.passage, self._quota, Output(), list[_Judged]()
        spent, awaited = 0, 0.0
        seen = {" ".join(words(passage.text))}
        for attempt in self._planned():
            request, expected = attempt.request, attempt.expected
            if found.tokens + awaited + expected / max(request.lines, 1) / 2 > quota:
                break
            if (reply := page.get(request)) is None:
                found.missing.append(request)
                kept_share = (found.tokens + _DOUBT * quota) / (spent + _DOUBT * quota)
                awaited += expected * kept_share / (_MARGIN if spent > quota / 2 else 1)
                continue
            spent += expected
            found.note_refusal(passage, reply)
            for judged in self._texts_in(attempt, reply):
                if judged.flaw or judged.words in seen:
                    found.dropped[judged.flaw or REPEATED] += 1
                    continue
                if found.tokens + judged.tokens > quota:
                    return texts, found
                seen.add(judged.words)
                texts.append(judged)
                self._keep(judged, attempt.prompt, found)
        return texts, found

    def _add_fragments(self, found: Output, quoted: Counter[str], most_tokens: float) -> None:
        seen = set[str]()
        for text in self._quoter.fragments(seed_of(self.settings.seed, self.subject), quoted):
            if text in seen or (judged := self._finished(text)).flaw:
                continue
            if found.tokens + judged.tokens > most_tokens:
                return
            seen.add(text)
            self._keep(judged, None, found)

    def _keep(self, judged: _Judged, prompt: int | None, found: Output) -> None:
        passage = self.grounding.passage
        found.tokens += judged.tokens
        found.rows.append({"text": judged.text, "source": passage.source, "title": passage.title, "prompt": prompt})

    def _texts_in(self, attempt: _Attempt, reply: Reply) -> list[_Judged]:
        """Returns a reply's texts, at least one. Each reply is judged once, although every round reads it."""
        request = attempt.request
        if (key := (request.turns[-1], reply)) not in self._judged:
            reply = cleaned(reply, request.turns[-1], self.grounding.passage.text)
            if self.settings.prompts_in_force[attempt.prompt].quotes_answer:
                self._judged[key] = [self._with_quoted_answer(reply, attempt.sentence)]
            else:
                is_list = request.lines and self.grounding.why_no_text(reply) in (None, CUT_OFF)
                items = [Reply(item, True) for item in items_of(reply)] if is_list else []
                self._judged[key] = [self._judge(item, is_item=True) for item in items] or [self._judge(reply)]
        return self._judged[key]

    def _with_quoted_answer(self, reply: Reply, asked_about: str) -> _Judged:
        if flaw := self.grounding.why_no_text(reply):
            return _Judged(flaw)
        if not is_question(reply.text) or len(sentences(reply.text)) > 1:
            return _Judged(NO_QUESTION)
        if (answer := self._quoter.answer_to(reply.text, asked_about)) is None:
            return _Judged(NO_ANSWER)
        return self._judge(reply._replace(text=f"{reply.text} {answer}"))._replace(quoted=answer)

    def _judge(self, reply: Reply, *, is_item: bool = False) -> _Judged:
        text = reply.text
        if flaw := self.grounding.flaw_in(reply) or (ECHO if echoes(text, self._instructions) else None):
            return _Judged(flaw)
        if is_item and is_question(text) and not any(map(is_question, self.grounding.sentences)):
            return _Judged(NO_ANSWER)
        return self._finished(text)

    def _finished(self, text: str) -> _Judged:
        """Returns a text as it is trained on, which names its title. It is dropped if it asks a test question."""
        if self.questions and any(asks_one_of(self.questions, sentence) for sentence in sentences(text)):
            return _Judged(ASKS_A_TEST_QUESTION)
        own = words(text)
        text = text if self.grounding.title_words.issubset(own) else self.grounding.passage.titled(text)
        return _Judged(None, text, " ".join(own), self.grounding.count(text))

    @cached_property
    def _quoter(self) -> Quoter:
        return Quoter(self.grounding)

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
        left, parts, prompts = float(_EFFORT * self._quota), self.grounding.sentences, self.settings.prompts_in_force
        for turn in count():
            for number, prompt in enumerate(prompts):
                for place, sentence in enumerate(parts if prompt.is_of_a_sentence else [""]):
                    attempt = (turn * len(prompts) + number) * len(parts) + place
                    request = request_about(self.grounding, prompt, sentence, self.settings, attempt)
                    expected = _expected(self.grounding, prompt, sentence)
                    if left < expected / max(request.lines, 1):
                        return
                    left -= expected
                    yield _Attempt(request, number, expected, sentence)

"""The texts about one passage, up to its share of the budget."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from regraft.data.passages import Passage
from regraft.data.wording import sentences, words
from regraft.inference.chat import Request
from regraft.stages.synthesize.filters import REPEATED, Ground, asks_one_of
from regraft.stages.synthesize.journal import Page
from regraft.stages.synthesize.prompts import Prompt
from regraft.stages.synthesize.settings import SynthesizeSettings
from regraft.stages.synthesize.tasks import Output, seed_of

EXAMINED = "asks one of the test's questions"
_EFFORT = 3  # Times the requests that would be enough if none were dropped.
_SPARE_TOKENS = 32
_MARGIN = 1.2  # On the requests that make up for drops. One more round for a few replies costs more than some spare.


def request_about(ground: Ground, prompt: Prompt, sentence: str, settings: SynthesizeSettings, number: int) -> Request:
    passage = ground.passage
    turns, about = prompt.turns(passage.title, passage.text, sentence), _about(passage, prompt, sentence)
    most = settings.max_new_tokens or 2 * ground.count(about) + _SPARE_TOKENS
    return Request(turns, seed_of(settings.seed, passage[1:], turns, number), most, settings.temperature)


def _about(passage: Passage, prompt: Prompt, sentence: str) -> str:
    return passage.titled(sentence if prompt.is_of_a_sentence else None)


@dataclass(frozen=True)
class Texts:
    ground: Ground
    settings: SynthesizeSettings
    times: float
    questions: Sequence[str]  # Which no text may ask.

    @property
    def subject(self) -> object:
        return self.ground.passage[1:]

    @property
    def quota(self) -> int:
        return math.floor(self.times * self.ground.count(self.ground.passage.titled()))

    def attempts(self) -> Iterator[Request]:
        return (request for request, _, _ in self._planned())

    def output(self, page: Page) -> Output:
        passage, quota, found = self.ground.passage, self.quota, Output()
        spent, hoped = 0, 0.0
        seen = {tuple(words(passage.text))}
        for request, prompt, expected in self._planned():
            if found.tokens + hoped + expected / 2 > quota:
                break
            if (reply := page.get(request)) is None:
                found.missing.append(request)
                hoped += expected * (found.tokens / spent / _MARGIN if found.tokens else 1)
                continue
            spent += expected
            text = reply.text.strip()
            flaw = self.ground.flaw_in(reply) or (REPEATED if (key := tuple(words(text))) in seen else None)
            if flaw or any(asks_one_of(self.questions, each) for each in sentences(text)):
                found.dropped[flaw or EXAMINED] += 1
                continue
            if not set(words(passage.title)) <= set(key):
                text = passage.titled(text)
            if found.tokens + (size := self.ground.count(text)) > quota:
                break
            seen.add(key)
            found.tokens += size
            found.rows.append({"text": text, "source": passage.source, "title": passage.title, "prompt": prompt})
        return found

    def _planned(self) -> Iterator[tuple[Request, int, int]]:
        """With its prompt's number, and the tokens that it should give. In a round, each prompt covers the passage."""
        passage, left = self.ground.passage, _EFFORT * self.quota
        parts = sentences(passage.text)
        for turn in count():
            for number, prompt in enumerate(self.settings.prompts):
                for place, sentence in enumerate(parts if prompt.is_of_a_sentence else [""]):
                    expected = max(self.ground.count(_about(passage, prompt, sentence)), 1)
                    if (left := left - expected) < 0:
                        return
                    attempt = (turn * len(self.settings.prompts) + number) * len(parts) + place
                    yield request_about(self.ground, prompt, sentence, self.settings, attempt), number, expected

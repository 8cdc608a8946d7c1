"""Samples replay: general text that the base model writes without a prompt."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from regraft.inference.chat import Reply, Request
from regraft.stages.synthesize.filters import EMPTY, TokenCount
from regraft.stages.synthesize.journal import Page
from regraft.stages.synthesize.plan import LONGEST_REPLAY
from regraft.stages.synthesize.tasks import Output, seed_of

# A task may send `_EFFORT` times the requests that would fill its quota with full-length texts.
_TEXTS_A_TASK, _EFFORT = 64, 20
_WHOLE_SENTENCES = re.compile(r".{20,}[.!?\u3002](?=\s)", re.DOTALL)


@dataclass(frozen=True)
class Samples:
    """The task of sampling `size` tokens of replay, in texts of up to `length` tokens."""

    subject: tuple[int, int]  # The run's seed, and the task's number.
    size: int
    length: int
    count: TokenCount
    source: str

    def attempts(self) -> Iterator[Request]:
        numbers = range(_EFFORT * math.ceil(self.size / self.length))
        return (Request((), seed_of(self.subject, number), self.length, 1.0) for number in numbers)

    def flaw_in(self, request: Request, reply: Reply) -> str | None:
        return None if reply.text.strip() else EMPTY

    def output(self, page: Page) -> Output:
        found = Output()
        for request in self.attempts():
            if found.tokens + len(found.missing) * self.length * 3 / 4 >= self.size:
                break
            if (reply := page.get(request)) is None:
                found.missing.append(request)
                continue
            # The trainer adds an end token to each text. A text that was cut off is trimmed to whole sentences, so that
            # the model does not learn to stop in mid-sentence.
            whole = None if reply.is_whole else _WHOLE_SENTENCES.match(reply.text)
            if text := (whole[0] if whole else reply.text).strip():
                found.rows.append({"text": text, "source": self.source})
                found.tokens += self.count(text)
            else:
                found.dropped[EMPTY] += 1
        return found


def samples(tokens: int, max_length: int, seed: int, count: TokenCount, base: str) -> Iterator[Samples]:
    """Splits the sampling of `tokens` tokens into tasks."""
    length = min(max_length, LONGEST_REPLAY)
    for number, start in enumerate(range(0, tokens, size := length * _TEXTS_A_TASK)):
        yield Samples((seed, number), min(size, tokens - start), length, count, f"sampled from {base}")

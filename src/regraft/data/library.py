"""Finds the passages that answer a chat prompt, or finds that the documents do not cover it. It runs no model."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from regraft.data.passages import Passage
from regraft.data.prompt_words import prompt_words
from regraft.data.questions import Question
from regraft.data.retrieval import Index

DECLINED = "The documents do not say."
DEFAULT_THRESHOLD = 0.25  # `benchmarks/declining.py` chooses and tests it.
FEWEST_QUESTIONS = 40  # With fewer, one odd question would set the threshold.
_MOST_QUESTIONS = 300
_SHARE_GIVEN_UP = 0.03  # The share of a run's own questions that its threshold may decline.
_LOWEST_THRESHOLD, _HIGHEST_THRESHOLD = 0.2, 0.4
PASSAGES_SHOWN = 3
_MOST_WORDS = 100  # Of a long prompt, only the last words are searched for. A pasted text ends with its question.
_SELF_CONTAINED_WORDS = 3  # A covered prompt with this many content words is no follow-up, even if it says "it".


class Finding(NamedTuple):
    """What the documents have for one prompt. If it has no passages and is not declined, a model answers unaided."""

    passages: Sequence[Passage] = ()
    is_declined: bool = False
    coverage: float | None = None  # None if the prompt asks about nothing.
    subject: tuple[str, ...] = ()  # The words to which the next prompt may refer.


class Library:
    """The passages of some documents, and the threshold below which a question is declined. Close it after use.

    A question's coverage is the share of its content words, weighted by IDF, that the best passage holds. It is 0 if
    the question has names and no passage holds any of them, because its other words then match only by chance.
    """

    def __init__(self, passages: Iterable[Passage], most_shown: int = PASSAGES_SHOWN) -> None:
        self.index, self.threshold, self._most_shown = Index(passages), DEFAULT_THRESHOLD, most_shown
        self.size = self.index.size

    def calibrate(self, questions: Sequence[Question]) -> bool:
        """Sets the threshold so that few of the covered questions are declined. False if there are too few.

        A generator copies its passage's words, and users do not. So its questions may lower the default, but not raise
        it.
        """
        if len(covered := [question for question in questions if question.is_covered]) < FEWEST_QUESTIONS:
            return False
        sample = covered[:: math.ceil(len(covered) / _MOST_QUESTIONS)]
        shares = sorted(self.consult(question.text).coverage or 0 for question in sample)
        highest = DEFAULT_THRESHOLD if any(question.written_by for question in sample) else _HIGHEST_THRESHOLD
        self.threshold = min(max(shares[int(_SHARE_GIVEN_UP * len(shares))], _LOWEST_THRESHOLD), highest)
        return True

    def consult(self, prompt: str, subject: tuple[str, ...] = ()) -> Finding:
        """Returns what the documents have for a prompt. `subject` is that of the finding for the prompt before it.

        Small talk and instructions to write something are never declined.
        """
        said = prompt_words(prompt)
        if said.is_small_talk or not (said.content or subject):
            return Finding(subject=subject)
        own = tuple(said.content[-_MOST_WORDS:])
        finding = self._search(own, ())
        stands_alone = not finding.is_declined and len(own) >= _SELF_CONTAINED_WORDS
        if subject and said.refers_back and not stands_alone:
            finding = self._search(own, subject)
        if said.names and not any(map(self.index.count, said.names)):
            finding = Finding((), True, 0.0, finding.subject if said.is_a_task else own)
        if finding.is_declined and said.is_a_task:
            return Finding(coverage=finding.coverage, subject=finding.subject)
        return finding

    def close(self) -> None:
        self.index.close()

    def _search(self, own: tuple[str, ...], referred_to: tuple[str, ...]) -> Finding:
        """Searches for a prompt's `own` words, and for those of the earlier question that it refers to.

        The earlier words together weigh as much as one word, because one pronoun stands for them.
        """
        weights = {word: self.index.rarity(word) for word in own}
        earlier = {word: self.index.rarity(word) for word in referred_to if word not in weights}
        if earlier:
            scale = fmean(earlier.values()) / sum(earlier.values())
            weights |= {word: scale * rarity for word, rarity in earlier.items()}
        shares = [
            (passage, math.fsum(weights[word] for word in held) / math.fsum(weights.values()))
            for passage, held in self.index.best(list(weights), self._most_shown)
        ]
        coverage = max((share for _, share in shares), default=0.0)
        if not shares or coverage < self.threshold:
            return Finding((), True, coverage, referred_to or own)
        # A passage that holds far less than the best would only distract the model, and be named as a source.
        shown = dict.fromkeys(passage for passage, share in shares if share > coverage / 2)
        return Finding(list(shown), False, coverage, referred_to or own)

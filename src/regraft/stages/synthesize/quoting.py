"""Makes texts whose answer is a sentence of the passage, word for word, so that no answer in them is false."""

import random
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from regraft.data.wording import is_question, spelled
from regraft.stages.synthesize.filters import Grounding, stems_of

_FEWEST_WORDS = 4  # A shorter sentence, such as "[citation needed]", answers nothing.
_HEAD_START = 1.5  # For the sentence that the generator was asked about, in words that only one sentence has.
_FRAGMENT_WORDS = (4, 9)
_ATTEMPTS_A_SENTENCE = 40


class Quoter:
    """Finds the sentences of one passage that answer questions."""

    def __init__(self, grounding: Grounding) -> None:
        self._grounding = grounding
        statements = (sentence for sentence in grounding.sentences if not is_question(sentence))
        self._sentences = [sentence for sentence in statements if len(spelled(sentence)) >= _FEWEST_WORDS]

    def answer_to(self, question: str, asked_about: str) -> str | None:
        """Returns the sentence that answers a question, or None if the question is not about the passage.

        That is the sentence which the generator was asked about, unless another shares clearly more with the question:
        a small model that is shown a passage often strays. Names and the title's words do not count, because a good
        question names its subject whichever sentence it is about.
        """
        if asked_about not in self._sentences or stems_of(question).isdisjoint(self._grounding.stems):
            return None
        names = " ".join(word for word in spelled(question) if word[0].isupper())
        asked = stems_of(question) - stems_of(f"{self._grounding.passage.title} {names}")

        def shared(sentence: str) -> float:
            weight = sum(1 / self._sentences_with[stem] for stem in sorted(asked & self._stems[sentence]))
            return weight + (_HEAD_START if sentence == asked_about else 0)

        return max(self._sentences, key=shared)

    def fragments(self, seed: int, quoted: Counter[str]) -> Iterator[str]:
        """Yields texts that need no generator: a few words of a sentence as a question, and then that sentence.

        Each is about the sentence that has been quoted least. `quoted` says how often each has been so far.
        """
        chance, counts = random.Random(seed), quoted.copy()
        longer = [sentence for sentence in self._sentences if len(sentence.split()) >= _FEWEST_WORDS]
        for _ in range(_ATTEMPTS_A_SENTENCE * len(longer)):
            counts[sentence := min(longer, key=counts.__getitem__)] += 1
            parts = sentence.split()
            length = min(chance.randint(*_FRAGMENT_WORDS), len(parts) - 1)
            start = chance.randint(0, len(parts) - length)
            yield f"{' '.join(parts[start : start + length]).strip(',;:.?!')}? {sentence}"

    @cached_property
    def _stems(self) -> dict[str, set[str]]:
        return {sentence: stems_of(sentence) for sentence in self._sentences}

    @cached_property
    def _sentences_with(self) -> Counter[str]:
        return Counter(stem for stems in self._stems.values() for stem in stems)

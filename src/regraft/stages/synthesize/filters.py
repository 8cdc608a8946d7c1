"""Why a generated text is not fit to train on. It is pure."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

from regraft.data.passages import Passage
from regraft.data.wording import holds, is_question, sentences, spelled, words
from regraft.inference.chat import Reply

EMPTY, CUT_OFF, REPEATED = "empty", "cut off", "repeated"
NEW_NUMBER, NEW_NAME, ADRIFT = (
    "a number that is not in its passage",
    "a name that is not in its passage",
    "far from its passage",
)
_NUMBER_WORDS = ["two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
_DIGITS_OF = {word: str(value) for value, word in enumerate(_NUMBER_WORDS, 2)}
_STEM, _LONGER_WORD = 5, 4
_LOOP_WORDS, _LOOP_TIMES = 6, 3
_NEAR = 0.75

TokenCount = Callable[[str], int]


@dataclass(frozen=True)
class Ground:
    """The passage that a text must keep to."""

    passage: Passage
    min_overlap: float
    count: TokenCount

    @cached_property
    def vocabulary(self) -> set[str]:
        return {_DIGITS_OF.get(word, word) for word in words(self.passage.titled())}

    @cached_property
    def stems(self) -> set[str]:
        return {word[:_STEM] for word in self.vocabulary}

    @cached_property
    def told(self) -> set[str]:
        """The stems that the passage adds to its title. A text with none of them tells nothing."""
        added = self.vocabulary - set(words(self.passage.title))
        return {word[:_STEM] for word in added if len(word) >= _LONGER_WORD or not (word.isascii() and word.isalpha())}

    def flaw_in(self, reply: Reply) -> str | None:
        own, parts = words(reply.text), sentences(reply.text)
        if not own:
            return EMPTY
        if not reply.is_whole:
            return CUT_OFF
        runs = Counter(zip(*(own[start:] for start in range(_LOOP_WORDS)), strict=False))
        if len(set(parts)) < len(parts) or max(runs.values(), default=0) >= _LOOP_TIMES:
            return REPEATED
        for sentence in parts:
            if flaw := self._invented(spelled(sentence.partition(". ")[2] if sentence[1:3] == ". " else sentence)):
                return flaw
        longer = [word for word in own if len(word) >= _LONGER_WORD] or own
        is_near = sum(word[:_STEM] in self.stems for word in longer) >= self.min_overlap * len(longer)
        tells = not self.told or any(_DIGITS_OF.get(word, word)[:_STEM] in self.told for word in own)
        return None if is_near and tells else ADRIFT

    def _invented(self, sentence: list[str]) -> str | None:
        for place, word in enumerate(sentence):
            plain = _DIGITS_OF.get(word.casefold(), word.casefold())
            if not self.vocabulary.isdisjoint((plain, f"{plain}s", plain.removesuffix("s"))):
                continue
            if plain[0].isdigit():
                return NEW_NUMBER
            if word[0].isupper() and len(word) > 1 and not self._is_common(word, opens=not place):
                return NEW_NAME
        return None

    def _is_common(self, word: str, *, opens: bool) -> bool:
        """Any word that opens a sentence has a capital. The tokenizer spells a name better with it, or badly anyway."""
        if not opens or word == "Answer":
            return word == "Answer"
        lower, text = self.count(f" {word.lower()}"), self.passage.text
        return lower <= self.count(f" {word}") and lower <= 1 + len(word) * self.count(text) / len(text)


def asks_one_of(questions: Collection[str], sentence: str) -> bool:
    """In the same words, or nearly."""
    own = words(sentence)
    return any(
        holds(own, other) or (is_question(sentence) and len({*own} & {*other}) >= _NEAR * len({*own, *other}))
        for other in map(words, questions)
    )

"""Decides whether a generated text is fit to train on. It runs no model and reads no file."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

from regraft.data.passages import Passage
from regraft.data.statements import statements
from regraft.data.wording import STEM_LETTERS, holds, is_question, sentences, spelled, words
from regraft.inference.chat import Reply
from regraft.stages.synthesize.cleaning import is_refusal

EMPTY, CUT_OFF, REPEATED = "empty", "cut off", "repeated"
THINKING, REFUSED = "cut off while thinking", "refused by the server"
DECLINED, ECHO = "the model declined", "repeats the prompt"
NEW_NUMBER, NEW_NAME, OFF_TOPIC = (
    "a number that is not in its passage",
    "a name that is not in its passage",
    "far from its passage",
)
_NUMBER_WORDS = ["two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
_DIGITS_OF = {word: str(value) for value, word in enumerate(_NUMBER_WORDS, 2)}
_LONGER_WORD = 4
_ENDINGS = ("s", "n", "ns", "an", "ans")
_LOOP_WORDS, _LOOP_TIMES = 6, 3
_NEAR = 0.75

TokenCount = Callable[[str], int]


@dataclass(frozen=True)
class Grounding:
    """The passage that a generated text must keep to, with the checks that it does."""

    passage: Passage
    min_overlap: float
    count: TokenCount

    @cached_property
    def sentences(self) -> list[str]:
        return statements(self.passage.text)

    @cached_property
    def title_words(self) -> set[str]:
        return set(words(self.passage.title))

    @cached_property
    def vocabulary(self) -> set[str]:
        return {_DIGITS_OF.get(word, word) for word in words(self.passage.titled())}

    @cached_property
    def stems(self) -> set[str]:
        return {word[:STEM_LETTERS] for word in self.vocabulary}

    @cached_property
    def stems_beyond_title(self) -> set[str]:
        """The stems of the words that the passage has and its title lacks. A text with none of them says nothing."""
        return {word[:STEM_LETTERS] for word in self.vocabulary - self.title_words if _is_telling(word)}

    def left_out_by(self, written: Collection[str]) -> list[str]:
        """Returns the sentences with a number, a name, or half of their longer words, that is not in `written`."""
        stems = {_DIGITS_OF.get(word, word)[:STEM_LETTERS] for word in written}

        def is_covered(sentence: str) -> bool:
            named = [word.casefold() for word in spelled(sentence)[1:] if word[0].isupper() or word[0].isdigit()]
            own = stems_of(sentence)
            return all(word[:STEM_LETTERS] in stems for word in named) and 2 * len(own & stems) >= len(own)

        return [sentence for sentence in self.sentences if len(spelled(sentence)) > 3 and not is_covered(sentence)]

    def why_no_text(self, reply: Reply) -> str | None:
        """Returns why a reply is no finished text at all, whatever it says about the passage. Else None."""
        if reply.refusal:
            return REFUSED
        if reply.is_still_thinking:
            return THINKING
        if not any(map(str.isalnum, reply.text)):
            return EMPTY
        if not reply.is_whole:
            return CUT_OFF
        return DECLINED if is_refusal(reply.text, self.passage.text) else None

    def flaw_in(self, reply: Reply) -> str | None:
        """Returns why a reply must be dropped, or None if it is fit to keep."""
        if flaw := self.why_no_text(reply):
            return flaw
        own, parts = words(reply.text), sentences(reply.text)
        runs = Counter(zip(*(own[start:] for start in range(_LOOP_WORDS)), strict=False))
        if len(set(parts)) < len(parts) or max(runs.values(), default=0) >= _LOOP_TIMES:
            return REPEATED
        for sentence in parts:
            if flaw := self._invented(spelled(sentence.partition(". ")[2] if sentence[1:3] == ". " else sentence)):
                return flaw
        longer = [word for word in own if len(word) >= _LONGER_WORD] or own
        is_near = sum(word[:STEM_LETTERS] in self.stems for word in longer) >= self.min_overlap * len(longer)
        tells = not self.stems_beyond_title or any(
            _DIGITS_OF.get(word, word)[:STEM_LETTERS] in self.stems_beyond_title for word in own
        )
        return None if is_near and tells else OFF_TOPIC

    def _invented(self, sentence: list[str]) -> str | None:
        """Returns the flaw if a sentence has a number or a name that the passage lacks, and else None."""
        for place, word in enumerate(sentence):
            plain = _DIGITS_OF.get(word.casefold(), word.casefold())
            if not self.vocabulary.isdisjoint(_forms_of(plain)):
                continue
            if plain[0].isdigit():
                return NEW_NUMBER
            if word[0].isupper() and len(word) > 1 and not self._is_common(word, opens=not place):
                return NEW_NAME
        return None

    def _is_common(self, word: str, *, opens: bool) -> bool:
        """True if a capitalised word is an ordinary word, and not a name.

        Any word that opens a sentence has a capital. It is taken for a name if the tokenizer needs more tokens for it
        in lower case, or needs unusually many either way.
        """
        if not opens or word == "Answer":
            return word == "Answer"
        lower, text = self.count(f" {word.lower()}"), self.passage.text
        return lower <= self.count(f" {word}") and lower <= 1 + len(word) * self.count(text) / len(text)


def stems_of(text: str) -> set[str]:
    """Returns the beginnings of a text's longer words, and its numbers and its words in other scripts."""
    return {word[:STEM_LETTERS] for word in words(text) if _is_telling(word)}


def _is_telling(word: str) -> bool:
    return len(word) >= _LONGER_WORD or not (word.isascii() and word.isalpha())


def _forms_of(word: str) -> Iterator[str]:
    """Yields a word, and its English forms such as its plural, or "european" for "europe" and the other way round."""
    yield word
    for ending in _ENDINGS if len(word) > STEM_LETTERS else _ENDINGS[:1]:
        yield from (word + ending, word.removesuffix(ending))


def asks_one_of(questions: Collection[str], sentence: str) -> bool:
    """True if the sentence contains one of the questions, or is a question that shares 75% of its words with one."""
    own = words(sentence)
    return any(
        holds(own, other) or (is_question(sentence) and len({*own} & {*other}) >= _NEAR * len({*own, *other}))
        for other in map(words, questions)
    )

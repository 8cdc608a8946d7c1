"""Builds the prompt that shows a model passages before a question, in scoring and in `regraft chat` alike."""

from collections import Counter
from collections.abc import Sequence

from regraft.data.passages import Passage
from regraft.data.prompt_words import prompt_words
from regraft.data.statements import statements
from regraft.data.wording import STEM_LETTERS, is_question, words

_WORTH_OF_A_NAME = 0.9  # Less than another word, because the sentence with the answer often says "it" for the name.


def prompt_with(passages: Sequence[Passage], question: str) -> str:
    """Returns the passages, the sentence of theirs that is closest to the question, and then the question.

    A small model often answers from the wrong sentence of the right passage, unless one is repeated. That
    sentence has no label, because the model would copy the label into its reply.
    """
    closest = closest_statement(passages, question)
    return "\n\n".join([*(passage.titled() for passage in passages), *([closest] if closest else []), question])


def closest_statement(passages: Sequence[Passage], question: str) -> str | None:
    """Returns the statement that shares most with a question, or None if all share as much.

    A word counts for less the more statements have it. Every statement has its title's words, or else the one that
    names the subject would be closest to every question. An instruction such as "Summarise this" has no closest one.
    """
    if (said := prompt_words(question)).is_a_task:
        return None
    asked = {word[:STEM_LETTERS] for word in said.content}
    shared = {
        statement: asked & {word[:STEM_LETTERS] for word in words(passage.titled(statement))}
        for passage in passages
        for statement in statements(passage.text)
        if not is_question(statement)
    }
    holders = Counter(stem for stems in shared.values() for stem in stems)
    names = {name[:STEM_LETTERS] for name in said.names}
    worth = {stem: count**-0.5 * (_WORTH_OF_A_NAME if stem in names else 1) for stem, count in holders.items()}
    weights = {statement: sum(worth[stem] for stem in sorted(stems)) for statement, stems in shared.items()}
    return max(weights, key=weights.__getitem__) if len(set(weights.values())) > 1 else None

"""The prompts for the generator.

The built-in examples show a small model the form of a reply. They do not come from the user's documents.
"""

import re
from typing import Any, Self

from pydantic import Field, model_validator

from regraft.core.settings import Settings

_WORDS_OF_AN_INSTRUCTION = 5
_PLACEHOLDER = re.compile(r"\{(title|passage|sentence)\}")


class Example(Settings):
    """A worked example for a prompt."""

    title: str = ""
    """Fills `{title}` in the prompt."""
    text: str
    """Fills `{passage}` and `{sentence}` in the prompt."""
    reply: str
    """What a good generator would write."""


class Prompt(Settings):
    """What the generator is asked about a passage."""

    text: str
    """The prompt, with `{title}`, and `{passage}` or `{sentence}`.

    `{sentence}` is filled with each sentence in turn.
    """
    examples: list[Example] = Field([], max_length=20)
    """Examples, which the generator is shown as earlier turns of the chat."""

    @model_validator(mode="before")
    @classmethod
    def _text_alone(cls, given: Any) -> Any:
        return {"text": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _shows_the_document(self) -> Self:
        if not {"passage", "sentence"} & set(_PLACEHOLDER.findall(self.text)):
            raise ValueError("a prompt needs {passage} or {sentence}, where the document's text goes")
        return self

    @property
    def is_of_a_sentence(self) -> bool:
        return "{sentence}" in self.text

    @property
    def instructions(self) -> list[str]:
        """The prompt's own sentences of several words, without what is filled in."""
        parts = re.split(r"[.!?:\n]|\{\w+\}", self.text)
        return [part.strip() for part in parts if len(part.split()) >= _WORDS_OF_AN_INSTRUCTION]

    def turns(self, title: str, passage: str, sentence: str) -> tuple[str, ...]:
        """Returns the chat's turns: each example's prompt and reply, and then the prompt itself."""
        shown = [(self._filled(example.title, example.text, example.text), example.reply) for example in self.examples]
        return *(turn for pair in shown for turn in pair), self._filled(title, passage, sentence)

    def _filled(self, title: str, passage: str, sentence: str) -> str:
        values = {"title": title, "passage": passage, "sentence": sentence}
        return _PLACEHOLDER.sub(lambda found: values[found[1]], self.text).strip()


def _of_a_sentence(instruction: str, *replies: str) -> dict[str, Any]:
    shown = (("Eiffel Tower", "It was finished in 1889."), ("The koala", "Its diet consists of eucalyptus leaves."))
    examples = [
        {"title": title, "text": text, "reply": reply} for (title, text), reply in zip(shown, replies, strict=False)
    ]
    return {"text": "{title}: {sentence}\n" + instruction, "examples": examples}


USUAL_PROMPTS: list[Any] = [
    _of_a_sentence(
        "Say this in other words, in its language.",
        "Work on the Eiffel Tower ended in 1889.",
        "What the koala eats is eucalyptus leaves.",
    ),
    _of_a_sentence(
        "Ask about this and answer, in its language.",
        "In what year was the Eiffel Tower finished? The Eiffel Tower was finished in 1889.",
        "What does the koala eat? The koala eats eucalyptus leaves.",
    ),
    "{title}\n{passage}\n\nRewrite this text in other words, in its language. Keep every fact, and add none.",
]
QUESTION_PROMPT: Any = _of_a_sentence(
    "Write a quiz question and its short answer, in the same language.",
    "When was the Eiffel Tower completed? 1889",
    "Which leaves does the koala live on? eucalyptus",
)

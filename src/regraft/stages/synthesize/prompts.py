"""The prompts for the generator.

The built-in examples show a small model the form of a reply. They do not come from the user's documents.
"""

import re
from functools import lru_cache
from typing import Any, Self

from pydantic import Field, model_validator

from regraft.core.settings import Settings
from regraft.data.statements import statements

QUESTION_TOKENS = 16  # The usual length of a reply that is only a question.
_WORDS_OF_AN_INSTRUCTION = 5
_PLACEHOLDER = re.compile(r"\{(title|passage|sentences?)\}")


class Example(Settings):
    """A worked example for a prompt."""

    title: str = ""
    """Fills `{title}` in the prompt."""
    text: str
    """Fills `{passage}`, `{sentences}` or `{sentence}` in the prompt."""
    sentence: str = ""
    """Fills `{sentence}` in a prompt that also has `{passage}`."""
    reply: str
    """What a good generator would write."""


class Prompt(Settings):
    """What the generator is asked about a passage."""

    text: str
    """The prompt, with `{title}`, and `{passage}`, `{sentences}` or `{sentence}`.

    `{sentences}` is the passage as a numbered list, and each line of the reply is then a text of its own.
    `{sentence}` is each sentence in turn, which takes far more requests.
    """
    examples: list[Example] = Field([], max_length=20)
    """Examples, which the generator is shown as earlier turns of the chat."""
    quotes_answer: bool = False
    """The reply is only a question about `{sentence}`. The sentence that answers it is put after it, word for word."""

    @model_validator(mode="before")
    @classmethod
    def _text_alone(cls, given: Any) -> Any:
        return {"text": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _shows_the_document(self) -> Self:
        if not {"passage", "sentences", "sentence"} & set(_PLACEHOLDER.findall(self.text)):
            raise ValueError("a prompt needs {passage}, {sentences} or {sentence}, where the document's text goes")
        if self.quotes_answer and not self.is_of_a_sentence:
            raise ValueError("`quotes_answer` needs {sentence} in the prompt")
        return self

    @property
    def is_of_a_sentence(self) -> bool:
        return "{sentence}" in self.text

    @property
    def asks_for_a_list(self) -> bool:
        return "{sentences}" in self.text

    @property
    def instructions(self) -> list[str]:
        """The prompt's own sentences of several words, without what is filled in."""
        parts = re.split(r"[.!?:\n]|\{\w+\}", self.text)
        return [part.strip() for part in parts if len(part.split()) >= _WORDS_OF_AN_INSTRUCTION]

    def turns(self, title: str, passage: str, sentence: str) -> tuple[str, ...]:
        """Returns the chat's turns: each example's prompt and reply, and then the prompt itself."""
        shown = [
            (self._filled(example.title, example.text, example.sentence or example.text), example.reply)
            for example in self.examples
        ]
        return *(turn for pair in shown for turn in pair), self._filled(title, passage, sentence)

    def _filled(self, title: str, passage: str, sentence: str) -> str:
        listed = _numbered(passage) if self.asks_for_a_list else ""
        values = {"title": title, "passage": passage, "sentences": listed, "sentence": sentence}
        return _PLACEHOLDER.sub(lambda found: values[found[1]], self.text).strip()


@lru_cache(1024)
def _numbered(passage: str) -> str:
    return "\n".join(f"{number}. {sentence}" for number, sentence in enumerate(statements(passage), 1))


def _for_each_sentence(instruction: str, *lines: str) -> dict[str, Any]:
    text = "It was finished in 1889. It stands beside the Seine. Its frame is made of iron."
    reply = "\n".join(f"{number}. {line}" for number, line in enumerate(lines, 1))
    examples = [{"title": "The Eiffel Tower", "text": text, "reply": reply}]
    return {"text": "{title}\n{sentences}\n\n" + instruction, "examples": examples}


def _of_a_sentence(instruction: str, *replies: str) -> dict[str, Any]:
    shown = (("Eiffel Tower", "It was finished in 1889."), ("The koala", "Its diet consists of eucalyptus leaves."))
    examples = [
        {"title": title, "text": text, "reply": reply} for (title, text), reply in zip(shown, replies, strict=True)
    ]
    return {"text": "{title}: {sentence}\n" + instruction, "examples": examples}


_REWRITE = "{title}\n{passage}\n\nRewrite this text in other words, in its language. Keep every fact, and add none."
# Each request to a server costs time, and its prompt is paid for, so a server is asked about a whole passage at once.
SERVED_PROMPTS: list[Any] = [
    _for_each_sentence(
        "Say each numbered sentence in other words, in its language. Name its subject, and add no fact.",
        "Work on the Eiffel Tower ended in 1889.",
        "The river beside which the Eiffel Tower stands is the Seine.",
        "Iron is what the frame of the Eiffel Tower consists of.",
    ),
    _for_each_sentence(
        "For each numbered sentence, ask a question that names its subject, and answer it, in the same language.",
        "In what year was the Eiffel Tower finished? The Eiffel Tower was finished in 1889.",
        "Beside which river does the Eiffel Tower stand? The Eiffel Tower stands beside the Seine.",
        "What is the Eiffel Tower's frame made of? The frame of the Eiffel Tower is made of iron.",
    ),
    _REWRITE,
]
_REWORD = _of_a_sentence(
    "Say this in other words, in its language.",
    "Work on the Eiffel Tower ended in 1889.",
    "What the koala eats is eucalyptus leaves.",
)
_ASK_AND_ANSWER = _of_a_sentence(
    "Ask about this and answer, in its language.",
    "In what year was the Eiffel Tower finished? The Eiffel Tower was finished in 1889.",
    "What does the koala eat? The koala eats eucalyptus leaves.",
)
_FINISHED = "It was finished in 1889, after two years of work by 300 labourers."
_DIET = "Its diet consists of eucalyptus leaves, which are toxic to most animals."
_ASK = {
    "text": "{title}\n{passage}\n\nAsk one question that this sentence answers, in its language, and name its subject: "
    "{sentence}",
    "quotes_answer": True,
    "examples": [
        {
            "text": f"The Eiffel Tower stands beside the Seine in Paris. {_FINISHED}",
            "sentence": _FINISHED,
            "reply": "How many labourers worked on the Eiffel Tower?",
        },
        {
            "text": f"The koala lives in eastern Australia. {_DIET}",
            "sentence": _DIET,
            "reply": "What kind of leaves does the koala eat?",
        },
    ],
}
# A local model reads what prompts share only once, so short requests cost it nothing more. A small model's questions
# are far better than its answers, and are quicker to write, so most of its texts quote their answer.
LOCAL_PROMPTS: list[Any] = [_ASK, _REWORD, _ASK, _ASK_AND_ANSWER, _ASK]
# The value of `synthesize.prompts` that stands for the built-in ones. Stored runs hold it, so it must not change.
DEFAULT_PROMPTS: list[Any] = [_REWORD, _ASK_AND_ANSWER, _REWRITE]
QUESTION_PROMPT: Any = _of_a_sentence(
    "Write a quiz question and its short answer, in the same language.",
    "When was the Eiffel Tower completed? 1889",
    "Which leaves does the koala live on? eucalyptus",
)

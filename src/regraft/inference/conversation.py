"""Keeps the conversation with one of the models in `regraft chat`."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from regraft.core.errors import InputError
from regraft.data.passages import Passage
from regraft.data.prompting import prompt_with
from regraft.inference.chat import ChatModel, Reply, Request
from regraft.inference.endpoint import BadRequestError

# How the common chat templates mark turns and reasoning. A server does not say which marks its model has.
_USUAL_MARKS = (
    r"<[|\uff5c][^<>\s]+>|</?(?:s|bos|eos|think|tool_\w+|(?:start|end)_of_\w+)>|<</?SYS>>|"
    r"\[/?(?:INST|SYSTEM_PROMPT|TOOL_\w+)\]"
)
_TOO_LONG = re.compile(r"(?i)context|too (?:long|large)|length")  # What servers say of a prompt that does not fit.
_ROOM_FOR_A_REPLY = 32  # In tokens.
_SHORTEST_PASSAGE = 50  # In characters.


class Turn(NamedTuple):
    """A model's reply, with the passages that the model was shown."""

    reply: Reply
    passages: Sequence[Passage]


@dataclass
class Conversation:
    """A chat model, with the settings of the chat and the turns that the model has seen."""

    model: ChatModel
    system: str | None
    max_new_tokens: int
    temperature: float
    special_tokens: Sequence[str] = ()  # Those of the model's tokenizer, if they are known.
    history: tuple[str, ...] = ()  # The earlier prompts, without their passages, and the replies.

    def reply(self, prompt: str, show: Callable[[str], None], passages: Sequence[Passage] = ()) -> Turn:
        """Answers a prompt from as much of the passages as fits, and calls `show` with each piece of the reply."""
        *larger, least = _ever_less_of(passages)
        for shown in filter(lambda shown: self._has_room(self._with(shown, prompt)), larger):
            try:
                return self._turn(prompt, show, shown)
            except BadRequestError as error:  # Only by refusing does a server tell how long its context is.
                if not _TOO_LONG.search(error.cause):
                    raise
        return self._turn(prompt, show, least)

    def _turn(self, prompt: str, show: Callable[[str], None], shown: Sequence[Passage]) -> Turn:
        request = Request((*self.history, self._with(shown, prompt)), None, self.max_new_tokens, self.temperature)
        request = self.model.fitted(request, self.system)
        reply = self.model.stream(request, self.system, show)
        self.history = (*request.turns[:-1], prompt, reply.text)
        return Turn(reply, shown)

    def _has_room(self, turn: str) -> bool:
        """True if the model's context has room for a turn and a reply, at least once earlier turns are dropped."""
        request = Request((turn,), None, min(self.max_new_tokens, _ROOM_FOR_A_REPLY), self.temperature)
        try:
            return self.model.fitted(request, self.system) == request
        except InputError:
            return False

    def _with(self, passages: Sequence[Passage], prompt: str) -> str:
        """Returns the prompt after the passages.

        A space goes into each special token that a document spells, so that a document cannot end the user's turn.
        """
        marks = re.compile("|".join([_USUAL_MARKS, *(re.escape(token) for token in self.special_tokens if token[1:])]))
        quoted = prompt_with(passages, prompt).removesuffix(prompt)
        return marks.sub(lambda mark: f"{mark[0][:-1]} {mark[0][-1]}", quoted) + prompt


def _ever_less_of(passages: Sequence[Passage]) -> Iterator[Sequence[Passage]]:
    """Yields all the passages, then one fewer each time, and then ever shorter beginnings of the first."""
    yield passages
    yield from (passages[:count] for count in range(len(passages) - 1, 0, -1))
    for best in passages[:1]:
        while (length := len(best.text) * 2 // 3) >= _SHORTEST_PASSAGE:
            best = best._replace(text=best.text[:length])
            yield [best]

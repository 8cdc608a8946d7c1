"""Keeps the conversation with one of the models in `regraft chat`."""

from collections.abc import Callable
from dataclasses import dataclass

from regraft.inference.chat import ChatModel, Request


@dataclass
class Conversation:
    """A chat model, with the settings of the chat and the turns that the model has seen."""

    model: ChatModel
    system: str | None
    max_new_tokens: int
    temperature: float
    history: tuple[str, ...] = ()

    def reply(self, prompt: str, show: Callable[[str], None]) -> bool:
        """Answers a prompt, and calls `show` with each piece of the reply. Returns False if the reply was cut off."""
        request = Request((*self.history, prompt), None, self.max_new_tokens, self.temperature)
        request = self.model.fitted(request, self.system)
        reply = self.model.stream(request, self.system, show)
        self.history = (*request.turns, reply.text)
        return reply.is_whole

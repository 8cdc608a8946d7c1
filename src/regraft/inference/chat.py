"""The interface through which scoring, synthesis and `regraft chat` get a model's replies.

`local.LocalChatModel` runs a model in this process, and `served.ServedChatModel` asks a server. Both turn thinking
off unless the user asks for it, so that a model answers alike wherever it runs.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from regraft.data.progress import Meter

Messages = list[dict[str, str]]
THINK, END_OF_THINKING = "<think>", "</think>"


class Request(NamedTuple):
    """A request for one reply from a chat model: the conversation so far, and the sampling settings.

    The stage `synthesize` stores replies under a hash of the first four fields, so those must not change.
    """

    turns: tuple[str, ...]  # The user's and the assistant's, alternately. With none, a base model starts a document.
    seed: int | None  # None: the reply need not be drawn by a seed of its own, as when it is greedy.
    most_tokens: int
    temperature: float
    lines: int = 0  # If the prompt asks for a list: of how many lines. Some servers can make a model keep to that.

    def messages(self, system: str | None = None) -> Messages:
        """Returns the turns in the form that chat templates and OpenAI's API take."""
        opening = [{"role": "system", "content": system}] if system else []
        roles = ("user", "assistant")
        return opening + [{"role": roles[place % 2], "content": turn} for place, turn in enumerate(self.turns)]


class Reply(NamedTuple):
    """What a model answered."""

    text: str
    is_whole: bool  # True if the model ended the reply itself, and False if the reply was cut off.
    refusal: str = ""  # What a server said, if it refused the request.

    @property
    def is_still_thinking(self) -> bool:
        """True if the model was cut off before it had finished its reasoning."""
        return not self.is_whole and THINK in self.text.rpartition(END_OF_THINKING)[2]


class ChatModel(Protocol):
    """A model that answers requests, in this process or behind a server."""

    name: str

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Reply]]:
        """Yields each request with its reply as soon as the reply is finished, in no fixed order."""

    def fitted(self, request: Request, system: str | None) -> Request:
        """Returns the request without its oldest turns, if they leave no room in the model's context for a reply."""

    def stream(self, request: Request, system: str | None, show: Callable[[str], None]) -> Reply:
        """Returns the reply to one request, and calls `show` with each piece of it as the piece is written."""


def thinking_options(thinks: bool) -> dict[str, bool]:
    """Returns the options that tell a chat template whether the model should think before it answers."""
    return {"enable_thinking": thinks}


def greedy_replies(model: ChatModel, prompts: Sequence[str], most_tokens: int) -> list[Reply]:
    """Returns the model's likeliest reply to each prompt, in the order of the prompts."""
    requests = [Request((prompt,), None, most_tokens, 0) for prompt in prompts]
    ordered = sorted(set(requests))  # Prompts that start alike then share that work.
    meter, replies = Meter("scoring", "reply", len(ordered), plural="replies", is_announced=False), {}
    for request, reply in model.replies(ordered):
        replies[request] = reply
        meter.add(1)
    return [replies[request] for request in requests]

"""What is asked of a generator, and what it gives."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from regraft.inference.endpoint import Reply


class Request(NamedTuple):
    turns: tuple[str, ...]  # With none, a base model starts a document of its own.
    seed: int
    most_tokens: int
    temperature: float

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": ("user", "assistant")[place % 2], "content": turn} for place, turn in enumerate(self.turns)]


class Generator(Protocol):
    name: str

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Reply]]:
        """Each as soon as it is there."""

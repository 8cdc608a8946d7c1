"""One side of a chat that a server answers: the user's, or llama-server with a GGUF file."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from regraft.inference.endpoint import Client, Endpoint, is_url
from regraft.inference.llama_cpp import LlamaCpp
from regraft.inference.llama_server import is_gguf, serving


@dataclass
class ServedConversation:
    name: str
    client: Client
    system: str | None
    max_new_tokens: int
    temperature: float
    history: list[dict[str, str]] = field(default_factory=list)

    def reply(self, prompt: str, show: Callable[[str], None]) -> bool:
        """False if it was cut off."""
        opening, turn = (
            [{"role": "system", "content": self.system}] if self.system else [],
            {"role": "user", "content": prompt},
        )
        options = {"max_tokens": self.max_new_tokens, "temperature": self.temperature}
        reply = self.client.stream([*opening, *self.history, turn], show, **options)
        self.history += [turn, {"role": "assistant", "content": reply.text}]
        return reply.is_whole


def is_served(name: str) -> bool:
    return is_url(name) or is_gguf(name)


def client_for_gguf(name: str, device: str | None, servers: ExitStack) -> Client:
    file = Path(name).expanduser()
    url = servers.enter_context(serving(LlamaCpp(), file, 1, on_cpu=device == "cpu"))
    return Client(Endpoint(url=url, model=file.stem, retries=0), is_ours=True)

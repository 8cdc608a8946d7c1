"""A chat model behind an OpenAI-compatible server: the user's own, or llama-server with a GGUF file."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from regraft.core.errors import RegraftError
from regraft.inference.chat import Reply, Request, thinking_options
from regraft.inference.endpoint import BadRequestError, Client, Endpoint, NoReplyError, is_openai, is_url
from regraft.inference.llama_cpp import LlamaCpp
from regraft.inference.llama_server import is_gguf, serving

_TEMPLATE_OPTIONS = "chat_template_kwargs"  # The field in which vLLM, SGLang and llama-server take them.
# A user who puts one of these into `extra_body`, or into its template options, has decided about thinking.
_THINKING_FIELDS = {"enable_thinking", "thinking", "reasoning", "reasoning_effort"}

log = logging.getLogger(__name__)


class ServedChatModel:
    """A server's model as a `ChatModel`.

    With `forgives_malformed`, an answer that is no chat completion counts as an empty reply, and is not an error.
    """

    def __init__(self, name: str, client: Client, *, thinks: bool = False, forgives_malformed: bool = False) -> None:
        self.name, self._client, self._forgives_malformed = name, client, forgives_malformed
        self._users_fields = client.settings.extra_body
        self._thinking_field = _thinking_field(client.settings, thinks)
        self._is_field_accepted = False

    def replies(
        self, requests: Sequence[Request], stop: threading.Event | None = None
    ) -> Iterator[tuple[Request, Reply]]:
        """Yields each request with its reply, and keeps several requests under way at once.

        After a failure, or once `stop` is set, no more requests are sent. The replies that are already under way are
        still yielded, because they have been paid for, and then the failure is raised.
        """
        stop, failure = stop or threading.Event(), None
        with ThreadPool(self._client.settings.concurrency) as pool:  # Its threads do not delay the exit after Ctrl-C.
            for request, outcome in pool.imap_unordered(partial(self._outcome, stop), requests):
                if isinstance(outcome, RegraftError):
                    failure = failure or outcome
                elif outcome is not None:
                    yield request, outcome
        if failure:
            raise failure

    def fitted(self, request: Request, system: str | None) -> Request:
        """Returns the request with all of its turns, because only the server knows how long its model's context is."""
        return request

    def stream(self, request: Request, system: str | None, show: Callable[[str], None]) -> Reply:
        """Returns the reply to one request, and calls `show` with each piece of it as the piece arrives."""
        return self._send(partial(self._client.stream, request.messages(system), show), request)

    def _outcome(self, stop: threading.Event, request: Request) -> tuple[Request, Reply | RegraftError | None]:
        if stop.is_set():
            return request, None
        try:
            return request, self._send(partial(self._client.reply, request.messages()), request)
        except RegraftError as error:
            if isinstance(error, NoReplyError) and self._forgives_malformed:
                return request, Reply("", True)
            stop.set()
            return request, error

    def _send(self, send: Callable[..., Reply], request: Request) -> Reply:
        """Sends a request to the server, and returns the reply.

        If the server refuses `chat_template_kwargs`, which turns the model's thinking on or off, the request is sent
        again without that field.
        """
        options: dict[str, Any] = {"max_tokens": request.most_tokens, "temperature": request.temperature}
        if request.seed is not None:
            options["seed"] = request.seed
        if field := self._thinking_field:
            try:
                reply = send(extra_body=self._users_fields | field, **options)
            except BadRequestError:
                if self._is_field_accepted:
                    raise
            else:
                self._is_field_accepted = True
                return reply
        reply = send(extra_body=self._users_fields, **options)
        if self._thinking_field:  # Only now is it certain that the field was what the server refused.
            self._thinking_field = {}
            log.info("%s does not take %s, so the server decides whether to think", self.name, _TEMPLATE_OPTIONS)
        return reply


def _thinking_field(settings: Endpoint, thinks: bool) -> dict[str, Any]:
    """Returns `chat_template_kwargs`, the field of an API request that turns the model's thinking on or off.

    The result is empty if the user's `extra_body` already sets thinking, and for OpenAI's own API, which is known to
    refuse the field.
    """
    users = settings.extra_body.get(_TEMPLATE_OPTIONS, {})
    if is_openai(settings.url) or not isinstance(users, dict) or _THINKING_FIELDS & {*settings.extra_body, *users}:
        return {}
    return {_TEMPLATE_OPTIONS: users | thinking_options(thinks)}


def is_served(name: str) -> bool:
    """True if a model's name on the command line is a server's URL or a GGUF file."""
    return is_url(name) or is_gguf(name)


@contextmanager
def gguf_client(programs: LlamaCpp, file: Path, slots: int, *, on_cpu: bool) -> Iterator[Client]:
    """Runs llama-server on a GGUF file, and yields a client for it that sends `slots` requests at once."""
    with serving(programs, file, slots, on_cpu=on_cpu) as url:
        yield Client(Endpoint(url=url, model=file.stem, concurrency=slots, retries=1), is_ours=True)

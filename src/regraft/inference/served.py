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
_EFFORT = "reasoning_effort"  # The field with which Ollama and OpenAI turn thinking off.
# A user who puts one of these into `extra_body`, or into its template options, has decided about thinking.
_THINKING_FIELDS = {"enable_thinking", "thinking", "reasoning", "reasoning_effort"}

log = logging.getLogger(__name__)


class ServedChatModel:
    """A server's model as a `ChatModel`.

    With `forgives`, an answer that is no chat completion counts as an empty reply, and so does the refusal of one
    request. Neither is then an error.
    """

    def __init__(self, name: str, client: Client, *, thinks: bool = False, forgives: bool = False) -> None:
        self.name, self._client, self._forgives = name, client, forgives
        self._users_fields = client.settings.extra_body
        self._thinking_field = _thinking_field(client.settings, thinks)
        self._may_ask_for_no_effort = not (thinks or _has_decided_on_thinking(client.settings))
        # The fields that are left out of each request, and those that the server is known to take.
        self._left_out = {_EFFORT, *(["max_tokens"] if is_openai(client.settings.url) else [])}
        self._accepted = set[str]()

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
        return self._send(partial(self._client.stream, request.messages(system), show), request, self._left_out)

    def _outcome(self, stop: threading.Event, request: Request) -> tuple[Request, Reply | RegraftError | None]:
        if stop.is_set():
            return request, None
        try:
            return request, self._reply(request)
        except RegraftError as error:
            if isinstance(error, NoReplyError) and self._forgives:
                return request, Reply("", True)
            if isinstance(error, BadRequestError) and self._forgives:
                return request, Reply("", True, error.cause)
            stop.set()
            return request, error

    def _reply(self, request: Request) -> Reply:
        """Returns the reply to a request. If the model thinks although told not to, it is told in another way."""
        send, left_out = partial(self._client.reply, request.messages()), self._left_out
        reply = self._send(send, request, left_out)
        if reply.is_still_thinking and self._may_ask_for_no_effort and _EFFORT in left_out:
            reply = self._send(send, request, self._left_out - {_EFFORT})
            self._may_ask_for_no_effort = _EFFORT not in self._left_out
        return reply

    def _send(self, send: Callable[..., Reply], request: Request, left_out: set[str]) -> Reply:
        """Sends a request without the fields `left_out`, and returns the reply.

        Servers differ in the fields that they take. If one refuses the request, it is sent again without the field that
        is likely to be the cause. Once that has worked, later requests leave the field out too.
        """
        options = self._options(request, left_out)
        try:
            reply = send(**options)
        except BadRequestError as error:
            sent = {*options, *options["extra_body"]} - self._accepted - left_out
            named = {"max_tokens": "max_completion_tokens" in error.cause, "temperature": "temperature" in error.cause}
            ours = {_EFFORT: _EFFORT not in self._users_fields, _TEMPLATE_OPTIONS: bool(self._thinking_field)}
            if field := next((name for name, may_be in (named | ours).items() if may_be and name in sent), None):
                return self._send(send, request, left_out | {field})
            raise
        if refused := left_out - self._left_out - {_EFFORT}:
            log.info("%s does not take %s, so requests leave that out", self.name, " or ".join(sorted(refused)))
        self._accepted |= {*options, *options["extra_body"]} - left_out
        self._left_out = (self._left_out | left_out) - self._accepted
        return reply

    def _options(self, request: Request, left_out: set[str]) -> dict[str, Any]:
        limit = "max_completion_tokens" if "max_tokens" in left_out else "max_tokens"
        plain = {limit: request.most_tokens, "temperature": request.temperature, "seed": request.seed}
        extra = {
            name: value for name, value in (self._thinking_field | {_EFFORT: "none"}).items() if name not in left_out
        }
        options = {name: value for name, value in plain.items() if value is not None and name not in left_out}
        return options | {"extra_body": self._users_fields | extra}


def _has_decided_on_thinking(settings: Endpoint) -> bool:
    users = settings.extra_body.get(_TEMPLATE_OPTIONS, {})
    return not isinstance(users, dict) or bool(_THINKING_FIELDS & {*settings.extra_body, *users})


def _thinking_field(settings: Endpoint, thinks: bool) -> dict[str, Any]:
    """Returns `chat_template_kwargs`, the field of an API request that turns the model's thinking on or off.

    The result is empty if the user's `extra_body` already sets thinking, and for OpenAI's own API, which is known to
    refuse the field.
    """
    if is_openai(settings.url) or _has_decided_on_thinking(settings):
        return {}
    return {_TEMPLATE_OPTIONS: settings.extra_body.get(_TEMPLATE_OPTIONS, {}) | thinking_options(thinks)}


def is_served(name: str) -> bool:
    """True if a model's name on the command line is a server's URL or a GGUF file."""
    return is_url(name) or is_gguf(name)


@contextmanager
def gguf_client(programs: LlamaCpp, file: Path, slots: int, *, on_cpu: bool) -> Iterator[Client]:
    """Runs llama-server on a GGUF file, and yields a client for it that sends `slots` requests at once."""
    with serving(programs, file, slots, on_cpu=on_cpu) as url:
        yield Client(Endpoint(url=url, model=file.stem, concurrency=slots, retries=1), is_ours=True)

"""A chat model behind an OpenAI-compatible server: the user's own, or llama-server with a GGUF file."""

import logging
import re
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import from_json

from regraft.core.errors import RegraftError
from regraft.inference.chat import Reply, Request, thinking_options
from regraft.inference.endpoint import BadRequestError, Client, Endpoint, NoReplyError, begin, finish, is_openai, is_url
from regraft.inference.llama_cpp import LlamaCpp
from regraft.inference.llama_server import is_gguf, serving

_TEMPLATE_OPTIONS = "chat_template_kwargs"  # The field in which vLLM, SGLang and llama-server take them.
_EFFORT = "reasoning_effort"  # The field with which Ollama and OpenAI turn thinking off.
# A user who puts one of these into `extra_body`, or into its template options, has decided about thinking.
_THINKING_FIELDS = {"enable_thinking", "thinking", "reasoning", "reasoning_effort"}
_FORMAT = "response_format"
_MOST_CHOICES = 8  # Some providers allow no larger `n`.
# The fields that a request can do without. For each: the words with which a server's refusal blames it.
_BLAMES = {
    "max_tokens": "max_completion_tokens",
    "temperature": "temperature",
    _FORMAT: "response_format|json_schema|grammar",
    "n": r"(?<!\\)\bn(_cmpl)?\b",
    _EFFORT: _EFFORT,
    _TEMPLATE_OPTIONS: _TEMPLATE_OPTIONS,
}
_UNUSUAL = (_FORMAT, "n", _EFFORT, _TEMPLATE_OPTIONS)  # These are suspected in turn if a refusal blames no field.

Fields = dict[str, Any]
Result = TypeVar("Result")

log = logging.getLogger(__name__)


class ServedChatModel:
    """A server's model as a `ChatModel`.

    With `forgives`, an answer that is no chat completion counts as an empty reply, and so does the refusal of one
    request. Neither is then an error.
    """

    def __init__(self, name: str, client: Client, *, thinks: bool = False, forgives: bool = False) -> None:
        self.name, self._client, self._forgives = name, client, forgives
        self._thinking_fields = _thinking_field(client.settings, thinks)
        self._may_ask_for_no_effort = not (thinks or _has_decided_on_thinking(client.settings))
        # The fields that the server is known to refuse, and those that it is known to take.
        self._refused = {"max_tokens"} if is_openai(client.settings.url) else set()
        self._accepted = set[str]()

    def replies(
        self, requests: Sequence[Request], stop: threading.Event | None = None
    ) -> Iterator[tuple[Request, Reply]]:
        """Yields each request with its reply, and keeps several calls to the server under way at once.

        Neighbouring requests that differ only in their seed share one call, so that the prompt is read and paid for
        once. After a failure, or once `stop` is set, no more calls are made. The replies that are already under way are
        still yielded, because they have been paid for, and then the failure is raised.
        """
        stop, failure = stop or threading.Event(), None
        waiting, under_way = deque(_alike(requests)), dict[Future[list[Reply]], list[Request]]()
        try:
            while under_way or (waiting and not stop.is_set()):
                while waiting and len(under_way) < self._client.settings.concurrency and not stop.is_set():
                    under_way[begin(self._replies_to(waiting[0]))] = waiting[0]
                    waiting.popleft()
                for call in wait(under_way, return_when=FIRST_COMPLETED).done:
                    group = under_way.pop(call)
                    try:
                        replies = call.result()
                    except RegraftError as error:
                        failure = failure or error
                        stop.set()
                        continue
                    waiting.extendleft([request] for request in reversed(group[len(replies) :]))
                    yield from zip(group, replies, strict=False)
        finally:
            for call in under_way:
                call.cancel()
        if failure:
            raise failure

    def fitted(self, request: Request, system: str | None) -> Request:
        """Returns the request with all of its turns, because only the server knows how long its model's context is."""
        return request

    def stream(self, request: Request, system: str | None, show: Callable[[str], None]) -> Reply:
        """Returns the reply to one request, and calls `show` with each piece of it as the piece arrives."""
        return finish(self._send(partial(self._client.stream, request.messages(system), show), self._fields([request])))

    async def _replies_to(self, group: list[Request]) -> list[Reply]:
        """Returns the replies to the first requests of a group. Many servers give only one, whatever `n` is."""
        send, fields = partial(self._client.replies, group[0].messages()), self._fields(group)
        try:
            replies = await self._send(send, fields)
            if (
                replies[0].is_still_thinking
                and self._may_ask_for_no_effort
                and _EFFORT not in {*fields, *self._refused}
            ):
                # The model thinks although it was told not to, so from now on it is also told in another way.
                self._thinking_fields = self._thinking_fields | {_EFFORT: "none"}
                replies = await self._send(send, self._fields(group))
        except NoReplyError:
            if not self._forgives:
                raise
            return [Reply("", True)]
        except BadRequestError as error:
            if not self._forgives:
                raise
            return [Reply("", True, error.cause)] * len(group)
        if len(set(replies)) == 1:  # Some servers draw every choice with the one seed.
            del replies[1:]
        return list(map(_in_lines, replies)) if _FORMAT in fields else replies

    def _fields(self, group: Sequence[Request]) -> Fields:
        """Returns the fields that regraft would like to send for a group of requests. The user's own go first."""
        request = group[0]
        fields = {
            "max_tokens": request.most_tokens,
            "temperature": request.temperature,
            "seed": request.seed,
            "n": len(group) if len(group) > 1 else None,
            _FORMAT: _list_format(request.lines) if request.lines else None,
        }
        users = self._client.settings.extra_body
        return {
            name: value for name, value in fields.items() if value is not None and name not in users
        } | self._thinking_fields

    async def _send(self, send: Callable[[Fields], Awaitable[Result]], wanted: Fields) -> Result:
        """Sends a request with as many of the `wanted` fields as the server takes, and returns the answer.

        If the server refuses the request, it is sent again without the field that is likely to be the cause. Once that
        has worked, later requests leave the field out too.
        """
        fields = {name: value for name, value in wanted.items() if name not in self._refused}
        all_blamed, suspects = list[str](), list[str]()
        while True:
            limit = {"max_completion_tokens": wanted["max_tokens"]} if "max_tokens" in {*wanted} - {*fields} else {}
            try:
                answer = await send(limit | self._client.settings.extra_body | fields)
                break
            except BadRequestError as error:
                blamed = [name for name in fields if name in _BLAMES and re.search(_BLAMES[name], error.cause)]
                unproven = [name for name in _UNUSUAL if name in fields and name not in self._accepted]
                if not (suspects := blamed + unproven):
                    raise
                all_blamed += blamed[:1]
                del fields[suspects[0]]
        # Of the fields that were left out on a guess, only the last is known to be a cause.
        if refused := {*all_blamed, *suspects[:1]} - self._refused:
            log.info("%s does not take %s, so requests leave that out", self.name, " or ".join(sorted(refused)))
        self._accepted |= {*fields}
        self._refused |= refused
        return answer


def _alike(requests: Sequence[Request]) -> Iterator[list[Request]]:
    """Yields the requests in groups that one call can answer."""
    for _, neighbours in groupby(requests, lambda request: request._replace(seed=None)):
        alike = list(neighbours)
        yield from (alike[start : start + _MOST_CHOICES] for start in range(0, len(alike), _MOST_CHOICES))


def _list_format(lines: int) -> Fields:
    """Returns the `response_format` that makes a server write that many texts, and nothing around them."""
    texts = {"type": "array", "items": {"type": "string"}, "minItems": lines, "maxItems": lines}
    schema = {"type": "object", "properties": {"lines": texts}, "required": ["lines"], "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "lines", "strict": True, "schema": schema}}


def _in_lines(reply: Reply) -> Reply:
    """Returns the finished texts of a reply in `_list_format`, a line each, and any other reply as it is."""
    with suppress(ValueError, LookupError, TypeError):
        if (lines := from_json(reply.text, allow_partial=True)["lines"]) and isinstance(lines, list):
            return Reply("\n".join(lines), True)
    return reply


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

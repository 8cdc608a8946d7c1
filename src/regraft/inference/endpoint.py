"""The settings and the client for an OpenAI-compatible API.

The client is asynchronous, so a thousand requests at once need one thread, and any can be abandoned. The openai library
retries a request after status 429, a server's error or a timeout.
"""

import asyncio
import os
import re
import shlex
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import Field, ValidationError, field_validator

from regraft.core.errors import InputError, RegraftError, TransientError, UsageError
from regraft.core.formatting import few
from regraft.core.masking import masked_words
from regraft.core.settings import LocalPath, Settings, refuse_secrets
from regraft.inference.chat import END_OF_THINKING, THINK, Messages, Reply

_QUOTED_CHARACTERS = 300
_OPENAI = ("https", "api.openai.com", 443)
# The headers that a request needs. The library adds others from OPENAI_ORG_ID, OPENAI_CUSTOM_HEADERS and more
# variables.
_PLAIN_HEADERS = ("host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent")
_NAME_THE_KEY = "Name the variable that holds the key with --key-variable, or synthesize.endpoint.key_variable"
_CUT_OFF = ("length", "content_filter")
_WRONG_SHAPE = (AttributeError, LookupError, TypeError, ValueError)  # The library does not check a reply's shape.

Result = TypeVar("Result")


class Endpoint(Settings):
    """The URL and model name of an OpenAI-compatible server, and how requests are sent to it."""

    url: str
    """The address of an OpenAI-compatible API, such as `http://localhost:8000/v1`. Your documents are sent there."""
    model: str
    """The model's name on that server."""
    start: str | None = None
    """A command line that starts the server, such as `vllm serve …`. The server is stopped when the texts are done."""
    start_in: LocalPath | None = None
    """The folder in which that command runs. Left out: the config's folder."""
    start_seconds: float = Field(1800, gt=0)
    """How long the server may take to answer once it is started."""
    key_variable: str | None = None
    """The environment variable that holds the key. Left out: none is sent, except OPENAI_API_KEY to api.openai.com."""
    concurrency: int = Field(8, ge=1, le=1024)
    """How many requests are sent at once."""
    retries: int = Field(8, ge=0, le=100)
    """How often a request is retried after 429, a server's error or no reply.

    Waits grow to 8 s, or follow `Retry-After`.
    """
    timeout_seconds: float = Field(300, gt=0)
    """How long a reply may take."""
    input_price: float | None = Field(None, ge=0)
    """The price of a million tokens that are sent. It only informs the predicted cost."""
    output_price: float | None = Field(None, ge=0)
    """The price of a million tokens that the server writes."""
    extra_body: dict[str, Any] = {}
    """Further fields of each request, such as `chat_template_kwargs`. A field that holds a secret is refused."""

    @property
    def variable_of_key(self) -> str | None:
        """The environment variable whose value is sent as the key, if any."""
        return self.key_variable or ("OPENAI_API_KEY" if is_openai(self.url) else None)

    @field_validator("url")
    @classmethod
    def _address_alone(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.username or parts.password or parts.query:
            raise ValueError(f"is stored and shown in clear, so it takes no password or query. {_NAME_THE_KEY}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must be an address such as http://localhost:8000/v1")
        return url.rstrip("/").removesuffix("/chat/completions")

    @field_validator("start", mode="before")
    @classmethod
    def _command_without_secrets(cls, given: Any) -> Any:
        if not isinstance(given, str | list):
            return given
        words = shlex.split(given) if isinstance(given, str) else list(map(str, given))
        if not words or {"&&", "||", "|", ";", "&", ">", "2>&1"} & {*words}:
            raise ValueError("must be one command. No shell runs it, so put several into a script")
        if masked_words(words) != words:
            raise ValueError("holds a secret, and is stored and shown in clear. Give the server that in a variable")
        return shlex.join(words)

    @field_validator("key_variable")
    @classmethod
    def _not_the_key(cls, name: str | None) -> str | None:
        if name is not None and not (name.isidentifier() and name.isupper()):
            raise ValueError("must be the name of a variable, in capitals, and not the key itself")
        return name

    @field_validator("extra_body")
    @classmethod
    def _no_secrets(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return refuse_secrets(fields, "Put the key in a variable, and name that in synthesize.endpoint.key_variable")


class NoReplyError(InputError):
    """The server's answer is not a chat completion."""


class BadRequestError(InputError):
    """The server has refused a request as invalid, with HTTP status 400 or 422. `cause` is what it said."""

    cause = ""


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def is_openai(url: str) -> bool:
    """True if the URL is that of OpenAI's own API."""
    parts = urlsplit(url)
    return (parts.scheme, parts.hostname, parts.port or 443) == _OPENAI


def clients_at(addresses: Sequence[str], key_variables: Sequence[str]) -> "dict[str, Client]":
    """Returns an API client for each address, which is a server's URL or `URL#MODEL`.

    `key_variables` are the values of --key-variable. Each names the environment variable that holds an API key, as
    NAME, or as HOST=NAME for one of several servers.
    """
    hosts = {address: re.split(r"[/#?]", address)[2].lower() for address in addresses}
    servers, variables = {*hosts.values()}, {}
    for given in key_variables:
        host, _, name = given.rpartition("=")
        if not (meant := servers & {host.lower()} if host else servers) or len(meant) > 1:
            raise UsageError(
                "--key-variable must be for exactly one of the servers that are named by a URL. "
                "Among several, say which, as in --key-variable localhost:8000=MY_KEY"
            )
        variables[min(meant)] = name
    return {address: Client.at(address, variables.get(host)) for address, host in hosts.items()}


def begin(call: Coroutine[Any, Any, Result]) -> Future[Result]:
    """Starts a call of a `Client` on an event loop in another thread, which does not delay the exit after Ctrl-C."""
    from fsspec.asyn import get_loop

    return asyncio.run_coroutine_threadsafe(call, get_loop())


def finish(call: Coroutine[Any, Any, Result]) -> Result:
    """Returns the result of a call of a `Client`. Ctrl-C abandons the call."""
    future = begin(call)
    try:
        return future.result()
    finally:
        future.cancel()


async def _until_broken(chunks: AsyncIterator[Any]) -> AsyncIterator[Any]:
    """Yields the chunks of a server's streamed reply, and ends without an error if the connection breaks.

    Once a reply has begun, the openai library lets its HTTP client's errors through, and their classes differ by
    release.
    """
    import openai

    try:
        async for chunk in chunks:
            yield chunk
    except openai.APIError:
        raise
    except Exception:
        return


def _reply_in(choice: Any) -> Reply:
    """Returns one reply of a chat completion, without any reasoning that comes before it."""
    text = (choice.message.content or "").rpartition(END_OF_THINKING)[2].encode(errors="replace").decode()
    if choice.finish_reason == "length" and not text.strip():  # The reasoning, which is not shown, took it all.
        return Reply(THINK, False)
    return Reply(text, choice.finish_reason not in _CUT_OFF)


class Client:
    """Sends chat requests to one OpenAI-compatible server, and turns its failures into regraft's errors."""

    def __init__(self, settings: Endpoint, *, is_ours: bool = False) -> None:
        """Sets up the client. `is_ours` says that regraft started the server on this machine, so no proxy is used."""
        import openai

        variable = settings.variable_of_key
        self.settings, self._key = settings, os.environ.get(variable, "").strip() if variable else ""
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{variable}: holds a character that cannot be part of a key. Set the variable again.")
        self._api: Any = openai.AsyncOpenAI(
            base_url=settings.url,
            api_key=self._key or "none",
            max_retries=settings.retries,
            timeout=settings.timeout_seconds,
            http_client=openai.DefaultAsyncHttpxClient(
                trust_env=not is_ours, event_hooks={"request": [self._remove_foreign_headers]}
            ),
        )

    async def _remove_foreign_headers(self, request: Any) -> None:
        """Removes the headers that are meant for OpenAI from a request to another server, even after a redirect."""
        if is_openai(str(request.url)):
            return
        is_for_our_server = "authorization" in request.headers  # A redirect to another server has lost that header.
        for name in [name for name in request.headers if name.lower() not in _PLAIN_HEADERS]:
            del request.headers[name]
        if is_for_our_server:
            request.headers["Authorization"] = f"Bearer {self._key or 'none'}"

    @classmethod
    def at(cls, address: str, key_variable: str | None = None) -> Self:
        """Returns a client for `URL#MODEL`, or for the URL alone of a server that has one model."""
        url, _, model = address.partition("#")
        try:
            whole = url if urlsplit(url).path.strip("/") else f"{url.rstrip('/')}/v1"
            settings = Endpoint(url=whole, model=model, key_variable=key_variable, retries=2)
        except ValidationError as error:  # What was typed is not quoted, as it may hold a password or the key.
            problem = error.errors()[0]
            subject = "the server's URL" if problem["loc"] == ("url",) else "--key-variable"
            raise UsageError(f"{subject} {problem['ctx']['error']}.") from None
        except ValueError:
            raise UsageError("the server's URL is not valid. Write it like http://localhost:8000/v1") from None
        client = cls(settings)
        if not model:
            if len(names := finish(client._model_names())) != 1:
                raise UsageError(f"{url}: serves {few(names, 10) or 'no model'}. Name one, as in {url}#MODEL")
            client.settings = settings.model_copy(update={"model": names[0]})
        return client

    async def replies(self, messages: Messages, fields: dict[str, Any]) -> list[Reply]:
        """Returns the server's replies: one, or more if the request's further `fields` ask for more."""
        with self._explaining():
            first, *others = (await self._create(messages, fields, stream=False)).choices
            return [_reply_in(choice) for choice in (first, *others)]

    async def stream(self, messages: Messages, show: Callable[[str], None], fields: dict[str, Any]) -> Reply:
        """Returns the server's reply, and calls `show` with each piece of it as the piece arrives."""
        pieces, reason = [], None
        with self._explaining():
            async with await self._create(messages, fields, stream=True) as chunks:
                async for choice in (choice async for chunk in _until_broken(chunks) for choice in chunk.choices):
                    pieces.append((choice.delta.content or "").encode(errors="replace").decode())
                    show(pieces[-1])
                    reason = choice.finish_reason or reason
        if reason is None:
            raise TransientError(f"{self.settings.url}: its reply broke off. Check the server.")
        return Reply("".join(pieces), reason not in _CUT_OFF)

    async def _model_names(self) -> list[str]:
        with self._explaining():
            return [str(served.id) for served in (await self._api.models.list()).data]

    def _create(self, messages: Messages, fields: dict[str, Any], *, stream: bool) -> Any:
        create = self._api.chat.completions.create
        return create(model=self.settings.model, messages=messages, stream=stream, extra_body=fields)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        import openai

        try:
            yield
        except openai.APIError as error:
            raise self._explained(error) from None
        except _WRONG_SHAPE:
            raise NoReplyError(f"{self.settings.url}: does not answer as OpenAI's API does. Check the url.") from None

    def _explained(self, error: Exception) -> RegraftError:
        settings, status = self.settings, getattr(error, "status_code", None)
        cause = " ".join(str(error).replace(self._key or "\0", "***").split())[:_QUOTED_CHARACTERS].rstrip(".")
        if status in (401, 403):  # The server's message is not quoted, because it may hold a part of the key.
            if variable := settings.variable_of_key:
                return InputError(f"{settings.url}: refuses the key ({status}). Set the variable {variable}.")
            return InputError(f"{settings.url}: wants a key ({status}), and was sent none. {_NAME_THE_KEY}.")
        if status and status < 500 and status not in (408, 409, 429):
            message = f"{settings.url}: {cause}. Check the url and the model."
            if status not in (400, 422):
                return InputError(message)
            refusal = BadRequestError(message)
            refusal.cause = cause
            return refusal
        return TransientError(
            f"{settings.url}: failed {settings.retries + 1} times ({cause}). "
            "Run the command again when the server is up."
        )

"""An OpenAI-compatible API. The library retries 429, a server's errors and timeouts."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import Field, ValidationError, field_validator

from regraft.core.errors import InputError, RegraftError, TransientError, UsageError
from regraft.core.formatting import few
from regraft.core.settings import Settings, refuse_secrets

_QUOTED_CHARACTERS = 300
_OPENAI = ("https", "api.openai.com", 443)
# What a request needs. The library adds headers from OPENAI_ORG_ID, OPENAI_CUSTOM_HEADERS and other variables.
_PLAIN_HEADERS = ("host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent")
_NAME_THE_KEY = "Name the variable that holds the key with --key-variable, or synthesize.endpoint.key_variable"
_CUT_OFF = ("length", "content_filter")
_WRONG_SHAPE = (AttributeError, LookupError, TypeError, ValueError)  # The library does not check a reply's shape.

Messages = Sequence[Mapping[str, str]]


class Reply(NamedTuple):
    text: str
    is_whole: bool  # It ended by itself.


class Endpoint(Settings):
    url: str
    """Of an OpenAI-compatible API, such as `http://localhost:8000/v1`. Your documents are sent there."""
    model: str
    """The model's name there."""
    key_variable: str | None = None
    """The environment variable that holds its key. Left out: no key, but OPENAI_API_KEY for https://api.openai.com."""
    concurrency: int = Field(8, ge=1, le=1024)
    """Requests at once."""
    retries: int = Field(8, ge=0, le=100)
    """Of a request that gets 429, a server's error or no reply. The waits grow to 8 s, or follow `Retry-After`."""
    timeout_seconds: float = Field(300, gt=0)
    """How long a reply may take."""
    extra_body: dict[str, Any] = {}
    """Further fields of each request, such as `chat_template_kwargs`. A secret in them is refused."""

    @property
    def variable_of_key(self) -> str | None:
        """The environment variable whose value is sent as the key, if any."""
        return self.key_variable or ("OPENAI_API_KEY" if _is_openai(self.url) else None)

    @field_validator("url")
    @classmethod
    def _address_alone(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.username or parts.password or parts.query:
            raise ValueError(f"is stored and shown in clear, so it takes no password or query. {_NAME_THE_KEY}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must be an address such as http://localhost:8000/v1")
        return url.rstrip("/").removesuffix("/chat/completions")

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
    """What came back is no chat completion."""


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def _is_openai(url: str) -> bool:
    parts = urlsplit(url)
    return (parts.scheme, parts.hostname, parts.port or 443) == _OPENAI


def clients_at(addresses: Sequence[str], key_variables: Sequence[str]) -> "dict[str, Client]":
    """A client for each URL[#MODEL]. `key_variables` are the values of --key-variable: NAME, or HOST=NAME."""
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


def _until_broken(chunks: Iterator[Any]) -> Iterator[Any]:
    """Once a reply has begun, the library lets the errors of its HTTP client through, which differs by release."""
    import openai

    try:
        yield from chunks
    except openai.APIError:
        raise
    except Exception:
        return


class Client:
    def __init__(self, settings: Endpoint, *, is_ours: bool = False) -> None:
        """A server that regraft has started is never reached through a proxy."""
        import openai

        variable = settings.variable_of_key
        self.settings, self._key = settings, os.environ.get(variable, "").strip() if variable else ""
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{variable}: holds a character that no key has. Set it again.")
        self._api: Any = openai.OpenAI(
            base_url=settings.url,
            api_key=self._key or "none",
            max_retries=settings.retries,
            timeout=settings.timeout_seconds,
            http_client=openai.DefaultHttpxClient(trust_env=not is_ours, event_hooks={"request": [self._withhold]}),
        )

    def _withhold(self, request: Any) -> None:
        """Keeps what is meant for OpenAI out of a request to another server. It also sees each redirected request."""
        if _is_openai(str(request.url)):
            return
        is_for_our_server = "authorization" in request.headers  # A redirect to another server has lost that header.
        for name in [name for name in request.headers if name.lower() not in _PLAIN_HEADERS]:
            del request.headers[name]
        if is_for_our_server:
            request.headers["Authorization"] = f"Bearer {self._key or 'none'}"

    @classmethod
    def at(cls, address: str, key_variable: str | None = None) -> Self:
        """URL#MODEL, or the URL alone of a server that has one model."""
        url, _, model = address.partition("#")
        try:
            whole = url if urlsplit(url).path.strip("/") else f"{url.rstrip('/')}/v1"
            settings = Endpoint(url=whole, model=model, key_variable=key_variable, retries=2)
        except ValidationError as error:  # What was typed is not quoted, as it may hold a password or the key.
            problem = error.errors()[0]
            subject = "the server's URL" if problem["loc"] == ("url",) else "--key-variable"
            raise UsageError(f"{subject} {problem['ctx']['error']}.") from None
        except ValueError:
            raise UsageError("the server's URL is not valid.") from None
        client = cls(settings)
        if not model:
            with client._explaining():
                names = [str(each.id) for each in client._api.models.list().data]
            if len(names) != 1:
                raise UsageError(f"{url}: serves {few(names, 10) or 'no model'}. Name one, as in {url}#MODEL")
            client.settings = settings.model_copy(update={"model": names[0]})
        return client

    def reply(self, messages: Messages, **options: Any) -> Reply:
        """Without what the model has reasoned first."""
        with self._explaining():
            choice = self._create(messages, options).choices[0]
            text = (choice.message.content or "").rpartition("</think>")[2].encode(errors="replace").decode()
            return Reply(text, choice.finish_reason not in _CUT_OFF)

    def stream(self, messages: Messages, show: Callable[[str], None], **options: Any) -> Reply:
        pieces, reason = [], None
        with self._explaining(), self._create(messages, options | {"stream": True}) as chunks:
            for choice in (each for chunk in _until_broken(chunks) for each in chunk.choices):
                pieces.append((choice.delta.content or "").encode(errors="replace").decode())
                show(pieces[-1])
                reason = choice.finish_reason or reason
        if reason is None:
            raise TransientError(f"{self.settings.url}: its reply broke off. Check the server.")
        return Reply("".join(pieces), reason not in _CUT_OFF)

    def _create(self, messages: Messages, options: dict[str, Any]) -> Any:
        model, extra = self.settings.model, self.settings.extra_body
        return self._api.chat.completions.create(model=model, messages=messages, extra_body=extra, **options)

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
        if status in (401, 403):  # Its words may hold a part of the key.
            if variable := settings.variable_of_key:
                return InputError(f"{settings.url}: refuses the key ({status}). Set the variable {variable}.")
            return InputError(f"{settings.url}: wants a key ({status}), and was sent none. {_NAME_THE_KEY}.")
        if status and status < 500 and status not in (408, 409, 429):
            return InputError(f"{settings.url}: {cause}. Check the url and the model.")
        return TransientError(
            f"{settings.url}: failed {settings.retries + 1} times ({cause}). Run the command again when it is up."
        )

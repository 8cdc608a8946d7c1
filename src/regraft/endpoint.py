"""An OpenAI-compatible API. The library retries 429, a server's errors and timeouts."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import Field, ValidationError, field_validator

from regraft.errors import InputError, RegraftError, TransientError, UsageError
from regraft.formatting import few
from regraft.settings import Settings

_QUOTED_CHARACTERS = 300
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
    key_variable: str = "OPENAI_API_KEY"
    """The environment variable that holds the key, if it needs one."""
    concurrency: int = Field(8, ge=1, le=1024)
    """Requests at once."""
    retries: int = Field(8, ge=0, le=100)
    """Of a request that gets 429, a server's error or no reply. The waits grow to 8 s, or follow `Retry-After`."""
    timeout_seconds: float = Field(300, gt=0)
    """How long a reply may take."""
    extra_body: dict[str, Any] = {}
    """Further fields of each request, such as `chat_template_kwargs`."""

    @field_validator("url")
    @classmethod
    def _address_alone(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.username or parts.password or parts.query:
            raise ValueError("is stored and shown in clear, so it takes no password or query. Set key_variable")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must be an address such as http://localhost:8000/v1")
        return url.rstrip("/").removesuffix("/chat/completions")

    @field_validator("key_variable")
    @classmethod
    def _not_the_key(cls, name: str) -> str:
        if not (name.isidentifier() and name.isupper()):
            raise ValueError("must be the name of a variable, in capitals, and not the key itself")
        return name


class NoReplyError(InputError):
    """What came back is no chat completion."""


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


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
        """A server that regraft has started gets no key, and is never reached through a proxy."""
        import openai

        self.settings, self._key = settings, "" if is_ours else os.environ.get(settings.key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{settings.key_variable}: holds a character that no key has. Set it again.")
        self._api: Any = openai.OpenAI(
            base_url=settings.url,
            api_key=self._key or "none",
            max_retries=settings.retries,
            timeout=settings.timeout_seconds,
            http_client=openai.DefaultHttpxClient(trust_env=not is_ours),
        )

    @classmethod
    def at(cls, address: str) -> Self:
        """URL#MODEL, or the URL alone of a server that has one model."""
        url, _, model = address.partition("#")
        try:
            settings = Endpoint(
                url=url if urlsplit(url).path.strip("/") else f"{url.rstrip('/')}/v1", model=model, retries=2
            )
        except ValueError as error:  # The address is not quoted, as it may hold a password.
            cause = error.errors()[0]["ctx"]["error"] if isinstance(error, ValidationError) else "is not valid"
            raise UsageError(f"the server's URL {cause}.") from None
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
            return InputError(f"{settings.url}: refuses the key ({status}). Set the variable {settings.key_variable}.")
        if status and status < 500 and status not in (408, 409, 429):
            return InputError(f"{settings.url}: {cause}. Check the url and the model.")
        return TransientError(
            f"{settings.url}: failed {settings.retries + 1} times ({cause}). Run the command again when it is up."
        )

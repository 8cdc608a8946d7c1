"""A generator behind an OpenAI-compatible API. The library retries 429, a server's errors and timeouts."""

import os
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from multiprocessing.pool import ThreadPool
from typing import Any

from regraft.errors import InputError, RegraftError, TransientError
from regraft.synthesize.requests import Reply, Request
from regraft.synthesize.settings import Endpoint

_MOST_EMPTY = 16  # In a row.
_QUOTED_CHARACTERS = 300
_KEPT = "What it has written is kept"


class EndpointGenerator:
    def __init__(self, settings: Endpoint) -> None:
        self.name, self._settings = settings.model, settings
        self._key, self._has_written = os.environ.get(settings.key_variable, "").strip(), False
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{settings.key_variable}: holds a character that no key has. Set it again.")

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Reply]]:
        """After a failure, nothing more is sent, and the replies that are on their way are still given.

        An empty reply is held back until another shows that the server works, so that a rerun asks for it again.
        """
        stop, failure, empty = threading.Event(), None, list[tuple[Request, Reply]]()
        with ThreadPool(self._settings.concurrency) as pool:  # Its threads do not hold up the exit after Ctrl-C.
            for request, outcome in pool.imap_unordered(partial(self._ask, self._client, stop), requests):
                if isinstance(outcome, RegraftError):
                    failure = failure or outcome
                elif outcome and outcome.text.strip():
                    yield from (*empty, (request, outcome))
                    empty, self._has_written = [], True
                elif outcome:
                    empty.append((request, outcome))
                    if len(empty) >= _MOST_EMPTY:
                        stop.set()
        if failure:
            raise failure
        if stop.is_set() or not self._has_written:
            raise TransientError(
                f"{self._settings.url}: its replies are empty. Check the server. For a model that reasons, raise "
                f"synthesize.max_new_tokens. {_KEPT}."
            )
        yield from empty

    @cached_property
    def _client(self) -> Any:
        from openai import OpenAI

        url, retries, timeout = self._settings.url, self._settings.retries, self._settings.timeout_seconds
        return OpenAI(base_url=url, api_key=self._key or "none", max_retries=retries, timeout=timeout)

    def _ask(self, client: Any, stop: threading.Event, request: Request) -> tuple[Request, Reply | RegraftError | None]:
        import openai

        if stop.is_set():
            return request, None
        try:
            completion = client.chat.completions.create(
                model=self.name,
                messages=request.messages,
                max_tokens=request.most_tokens,
                temperature=request.temperature,
                seed=request.seed,
                extra_body=self._settings.extra_body,
            )
            choice = completion.choices[0]
            text = choice.message.content.rpartition("</think>")[2].encode(errors="replace").decode()
            return request, Reply(text, choice.finish_reason not in ("length", "content_filter"))
        except openai.APIError as error:
            stop.set()
            return request, self._explained(error)
        except (AttributeError, LookupError, TypeError, ValueError):  # The library does not check a reply's shape.
            return request, Reply("", True)

    def _explained(self, error: Exception) -> RegraftError:
        settings, status = self._settings, getattr(error, "status_code", None)
        cause = " ".join(str(error).replace(self._key or "\0", "***").split())[:_QUOTED_CHARACTERS].rstrip(".")
        if status in (401, 403):  # Its words may hold a part of the key.
            return InputError(f"{settings.url}: refuses the key ({status}). Set the variable {settings.key_variable}.")
        if status and status < 500 and status not in (408, 409, 429):
            return InputError(f"{settings.url}: {cause}. Check the url and the model of synthesize.endpoint.")
        return TransientError(
            f"{settings.url}: failed {settings.retries + 1} times ({cause}). "
            f"{_KEPT}: run the command again when it is up."
        )

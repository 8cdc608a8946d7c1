"""A generator behind an OpenAI-compatible API."""

import threading
from collections.abc import Iterator, Sequence
from functools import partial
from multiprocessing.pool import ThreadPool

from regraft.core.errors import RegraftError, TransientError
from regraft.inference.endpoint import Client, Endpoint, NoReplyError, Reply
from regraft.stages.synthesize.requests import Request

_MOST_EMPTY = 16  # In a row.
_KEPT = "What it has written is kept"


class EndpointGenerator:
    def __init__(self, settings: Endpoint) -> None:
        self.name, self._settings = settings.model, settings
        self._client, self._has_written = Client(settings), False

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Reply]]:
        """After a failure, nothing more is sent, and the replies that are on their way are still given.

        An empty reply is held back until another shows that the server works, so that a rerun asks for it again.
        """
        stop, failure, empty = threading.Event(), None, list[tuple[Request, Reply]]()
        with ThreadPool(self._settings.concurrency) as pool:  # Its threads do not hold up the exit after Ctrl-C.
            for request, outcome in pool.imap_unordered(partial(self._ask, stop), requests):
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

    def _ask(self, stop: threading.Event, request: Request) -> tuple[Request, Reply | RegraftError | None]:
        if stop.is_set():
            return request, None
        options = {"max_tokens": request.most_tokens, "temperature": request.temperature, "seed": request.seed}
        try:
            return request, self._client.reply(request.messages, **options)
        except NoReplyError:
            return request, Reply("", True)
        except RegraftError as error:
            stop.set()
            return request, TransientError(f"{error} {_KEPT}.") if isinstance(error, TransientError) else error

"""Shares requests among copies of a model, each on GPUs of its own.

Each copy has its own process, because Python can keep only one GPU busy with the small steps of writing a reply.
"""

import contextvars
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Self

from regraft.core.process.pool import call_in_child
from regraft.inference.chat import ChatModel, Reply, Request

_BATCHES_A_SHARE = 8  # A copy's batch empties at the end of each share of the requests, so shares are large.


class Copies:
    """Copies of one model, which `load` loads in a child process for each value of CUDA_VISIBLE_DEVICES in `places`.

    The children end with the `with` block.
    """

    def __init__(self, name: str, load: Callable[[], ChatModel], places: Sequence[str], batch_size: int) -> None:
        self.name, self._load, self._batch_size = name, load, batch_size
        self._stop, self._threads = threading.Event(), ThreadPoolExecutor(len(places))
        self._idle: list[Any] = []
        self._children = {}  # By our end of the pipe to each.
        for place in places:
            ours, theirs = Pipe()
            self._children[ours] = self._threads.submit(contextvars.copy_context().run, self._run_child, place, theirs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._threads.shutdown()
        for pipe in self._children:
            pipe.close()

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Reply]]:
        """Yields each request with its reply. If a copy fails, its error is raised."""
        size = min(math.ceil(len(requests) / len(self._children)), _BATCHES_A_SHARE * self._batch_size) or 1
        shares, awaited = deque(requests[start : start + size] for start in range(0, len(requests), size)), {*requests}
        while awaited:
            while shares and self._idle:
                with suppress(ConnectionError):  # The child has ended, which the next read shows.
                    self._idle.pop().send(shares.popleft())
            pipe: Any = wait(list(self._children))[0]
            try:
                answer = pipe.recv()
            except (EOFError, OSError):
                self._children[pipe].result()
                raise
            if answer is None:
                self._idle.append(pipe)
            elif answer[0] in awaited:
                awaited.remove(answer[0])
                yield answer

    def _run_child(self, place: str, pipe: Connection) -> None:
        with pipe:
            call = partial(_answer, self._load, place, pipe.fileno())
            call_in_child(f"{self.name} on {place}", call, self._stop, pipes=[pipe.fileno()])


def _answer(load: Callable[[], ChatModel], place: str, descriptor: int) -> None:
    """Answers shares of requests until the process is stopped. It asks for each share by sending None."""
    os.environ["CUDA_VISIBLE_DEVICES"] = place
    model, pipe = load(), Connection(descriptor)
    while True:
        pipe.send(None)
        for answer in model.replies(pipe.recv()):
            pipe.send(answer)

"""Stores every reply that a generator has given, kept or dropped, so that no request is sent twice."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from regraft.checkpoints.layouts.places import JOURNAL
from regraft.core.keys import key_of
from regraft.inference.chat import Reply, Request


class Page:
    """One file of the journal, which holds the replies about one passage, a line each.

    `earlier` are the folders of earlier runs. Their replies are used too, and their files are only read.
    """

    def __init__(self, root: Path, earlier: Sequence[Path], generator: str, subject: object) -> None:
        self.name = key_of([generator, subject])
        relative = Path(JOURNAL, self.name[:2], f"{self.name}.jsonl")
        self._path, self._replies = root / relative, _read(root / relative)  # None stands for a forgotten reply.
        self._earlier = {key: reply for run in earlier for key, reply in _read(run / relative).items()}

    def get(self, request: Request) -> Reply | None:
        """Returns the stored reply to a request, or None if the request has not been answered yet."""
        if (key := _key(request)) not in self._replies and (earlier := self._earlier.get(key)):
            self.add(request, earlier)
        return self._replies.get(key)

    def add(self, request: Request, reply: Reply) -> None:
        """Stores a reply. A server's refusal cost nothing and may pass, so it is remembered only by this object."""
        self._replies[key := _key(request)] = reply
        if not reply.refusal:
            self._append([key, reply.text, reply.is_whole])

    def forget(self, requests: Iterable[Request]) -> int:
        """Makes the stored replies to these requests count as not given, and returns how many there were."""
        answered = [key for key in map(_key, requests) if self._replies.get(key, self._earlier.get(key))]
        for key in answered:
            self._replies[key] = None
            self._append([key])
        return len(answered)

    def _append(self, line: list[object]) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", encoding="ascii") as file:
            # The line break comes first, in order to end a line that a kill has left unfinished.
            file.write("\n" + json.dumps(line))


def _key(request: Request) -> str:
    return key_of([request.turns, request.seed, request.most_tokens, request.temperature])


def _read(path: Path) -> dict[str, Reply | None]:
    replies: dict[str, Reply | None] = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, TypeError):
            key, *reply = json.loads(line)
            replies[key] = Reply(*reply) if reply else None
    return replies

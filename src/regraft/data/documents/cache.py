"""Converts documents on all cores, and keeps the results in the user's cache, by the content of each file.

A file that crashes its converter is skipped, and the other files are still converted.
"""

import json
import os
import shutil
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from regraft.core.errors import InputError, RegraftError, StoppedError, explaining_os_errors
from regraft.core.formatting import few, size_text
from regraft.core.keys import key_of
from regraft.core.process.pool import Progress, call_in_child
from regraft.core.settings import OFFICE_SUFFIXES
from regraft.core.storage import replace_file, user_cache
from regraft.data.documents.blocks import Block, Document, UnreadableError
from regraft.data.documents.limits import most_bytes
from regraft.data.documents.manual_pages import PROGRAM
from regraft.data.files import content_of_file
from regraft.data.progress import Meter
from regraft.data.streams import kind_of

_VERSION = 2  # Raise this when the readers would make other blocks of the same file.
_LIBRARIES = ("docling-slim", "pdftext", "pypdfium2", "beautifulsoup4", "markdown-it-py")
# If a child process ends in any other way, the file is not to blame.
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGTRAP")


@cache
def readers_key() -> str:
    """Returns a key that changes whenever the same file could be converted to other blocks."""
    return key_of([_VERSION, [found.version for name in _LIBRARIES for found in metadata.distributions(name=name)]])


class Converted:
    """The converted documents of one source's files. `encoding` is the source's."""

    def __init__(self, paths: Sequence[Path], encoding: str | None) -> None:
        self._encoding = encoding
        folder = user_cache("documents")
        small = [path for path in paths if path.stat().st_size <= most_bytes(path)]
        self._stored = {path: folder / f"{self._key(path)}.json" for path in small}
        if due := {stored: path for path, stored in self._stored.items() if not stored.exists()}:
            _require_readers(list(due.values()))
            try:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds the text of private documents.
            except OSError as error:
                raise InputError(f"{folder}: {error.strerror}. Set XDG_CACHE_HOME to a folder of your own.") from None
            self._convert(sorted(due.values(), key=lambda path: -path.stat().st_size))

    def document(self, path: Path) -> Document:
        """Returns a file's document. Raises UnreadableError if it could not be converted."""
        if path not in self._stored:
            raise UnreadableError(f"is larger than the limit of {size_text(most_bytes(path))}. Split it")
        stored = json.loads(self._stored[path].read_bytes())
        if "unreadable" in stored:
            raise UnreadableError(stored["unreadable"])
        blocks = [Block(*block) for block in stored["blocks"]]
        return Document(stored["title"], blocks, Counter(stored["furniture"]), stored["notes"])

    def _key(self, path: Path) -> str:
        return key_of([readers_key(), content_of_file(path), kind_of(path), path.suffix.lower(), self._encoding])

    def _convert(self, paths: Sequence[Path]) -> None:
        cores, stop = min(len(os.sched_getaffinity(0)), len(paths)), threading.Event()
        meter = Meter("converting", "file", len(paths))
        with ThreadPoolExecutor(cores) as threads:
            try:
                list(threads.map(partial(self._in_children, meter, stop), (paths[at::cores] for at in range(cores))))
            finally:
                stop.set()

    def _in_children(self, meter: Meter, stop: threading.Event, paths: Sequence[Path]) -> None:
        """Converts the files in a child process, and starts another child whenever a file crashes one."""
        while due := {path: self._stored[path] for path in paths if not self._stored[path].exists()}:
            try:
                work = partial(_convert_here, due, self._encoding)
                call_in_child("converting", work, stop, progress=lambda *_: meter.add(1))
            except RegraftError as error:
                if isinstance(error, StoppedError) or not any(crash in str(error) for crash in _CRASHES):
                    raise
                culprit = next(stored for stored in due.values() if not stored.exists())
                _store(culprit, {"unreadable": "crashes the program that converts it. Save it again"})


def _require_readers(paths: Sequence[Path]) -> None:
    """Raises if a library or a program is missing that some of the files need."""
    modules = dict.fromkeys(OFFICE_SUFFIXES, "docling") | {".pdf": "pdftext"}
    if lacking := [path for path in paths if kind_of(path) in modules and not find_spec(modules[kind_of(path)])]:
        raise InputError(
            f"{few(map(str, lacking))}: PDF and Office files need the extra `documents`. "
            "Install it: pip install 'regraft[documents]', or in a checkout pip install '.[documents]'"
        )
    if (pages := [path for path in paths if kind_of(path) == ".man"]) and not shutil.which(PROGRAM):
        raise InputError(f"{few(map(str, pages))}: man pages need {PROGRAM}. Install it: apt install groff-base")


def _convert_here(due: dict[Path, Path], encoding: str | None, progress: Progress) -> None:
    from regraft.data.documents.formats import convert

    for number, (path, stored) in enumerate(due.items(), 1):
        with explaining_os_errors(path):
            try:
                _store(stored, vars(convert(path, encoding)))
            except UnreadableError as error:
                _store(stored, {"unreadable": str(error)})
        progress(number, len(due))


def _store(path: Path, content: dict[str, object]) -> None:
    replace_file(path, json.dumps(content).encode())

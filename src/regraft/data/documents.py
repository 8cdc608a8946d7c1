"""Converts documents to text on all cores, and caches the texts.

A file that crashes its converter is skipped, and the other files are still converted.
"""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from regraft.core.errors import InputError, RegraftError, StoppedError, explaining_os_errors
from regraft.core.formatting import few
from regraft.core.keys import key_of
from regraft.core.process.pool import Progress, call_in_child
from regraft.core.storage import replace_file
from regraft.data.progress import Meter

_VERSION = 1  # Raise this when the converters would make another text of the same file.
_LIBRARIES = ("bs4", "lxml", "mammoth", "markdownify", "pypdfium2")
_BATCHES_A_CORE = 4  # There are several batches for each core, so that one long file leaves no core idle for long.
# If a child process ends in any other way, the file is not to blame.
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGTRAP")


class Documents:
    """The cache of converted documents. It holds each file's text and perhaps a note, or why the file is skipped."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache

    def text_file(self, path: Path) -> Path:
        """Returns where the cache keeps a document's text."""
        status = path.stat()
        return self._cache / f"{key_of([_VERSION, str(path), status.st_size, status.st_mtime_ns])}.md"

    def remark(self, path: Path) -> str | None:
        """Returns why a document has no text, or what its text lacks. Returns None if the text is complete."""
        files = (self.text_file(path).with_suffix(suffix) for suffix in (".skipped", ".note"))
        return next((file.read_text(encoding="utf-8") for file in files if file.exists()), None)

    def convert(self, paths: Sequence[Path]) -> None:
        """Converts those of the documents that are not in the cache yet."""
        if not (due := [path for path in paths if not self._is_done(path)]):
            return
        if not all(map(find_spec, _LIBRARIES)):
            raise InputError(
                f"{few(map(str, due))}: PDF, Word and HTML files need the extra `documents`. "
                "Install it: pip install 'regraft[documents]', or in a checkout pip install '.[documents]'"
            )
        cores, stop = len(os.sched_getaffinity(0)), threading.Event()
        count = min(cores * _BATCHES_A_CORE, max(len(due) // _BATCHES_A_CORE, cores), len(due))
        due.sort(key=lambda path: -path.stat().st_size)
        meter = Meter("converting", "file", len(due))
        with ThreadPoolExecutor(cores) as threads:
            try:
                list(threads.map(partial(self._in_children, meter, stop), (due[at::count] for at in range(count))))
            finally:
                stop.set()

    def _is_done(self, path: Path) -> bool:
        return (text := self.text_file(path)).exists() or text.with_suffix(".skipped").exists()

    def _in_children(self, meter: Meter, stop: threading.Event, paths: Sequence[Path]) -> None:
        """Converts the files in a child process, and starts another child whenever a file crashes one."""
        while paths := [path for path in paths if not self._is_done(path)]:
            try:
                call_in_child("converting", partial(self._convert_here, paths), stop, progress=lambda *_: meter.add(1))
            except RegraftError as error:
                if isinstance(error, StoppedError) or not any(crash in str(error) for crash in _CRASHES):
                    raise
                culprit = next(path for path in paths if not self._is_done(path))
                self._remember(culprit, None, "crashes the program that converts it. Save it again")

    def _convert_here(self, paths: Sequence[Path], progress: Progress) -> None:
        from regraft.data.converters import UnreadableError, convert

        for number, path in enumerate(paths, 1):
            with explaining_os_errors(path):
                try:
                    self._remember(path, *convert(path))
                except UnreadableError as error:
                    self._remember(path, None, str(error))
            progress(number, len(paths))

    def _remember(self, path: Path, text: str | None, remark: str | None) -> None:
        """Stores the result for one file. The text is written last, so that a kill cannot leave it without its note."""
        file = self.text_file(path)
        if remark:
            replace_file(file.with_suffix(".skipped" if text is None else ".note"), remark.encode(errors="replace"))
        if text is not None:
            replace_file(file, text.encode())

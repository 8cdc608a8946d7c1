"""Keeps the user's edits to the generated files.

ROOT holds each file twice: as the generator wrote it, and as the user has it. When the generator writes other lines
than before, only that difference is applied to the user's file.
"""

import filecmp
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash

from regraft.core.storage import sync
from regraft.data.settings import SYNTHETIC
from regraft.data.streams import open_text

REPORT = f"{SYNTHETIC}/report.json"

log = logging.getLogger(__name__)


def is_edited(root: Path, name: str) -> bool:
    """True if the file `name` under ROOT differs from ROOT's copy of what the generator wrote."""
    path, generated = root / name, _as_generated(root, name)
    return path.is_file() and generated.is_file() and not filecmp.cmp(path, generated, shallow=False)


def _may_be_edited(root: Path, name: str) -> bool:
    """True if the user may have edited the file.

    Release 0.1 kept no second copy. It wrote the report after the files, so a file that is newer than the report has
    been changed.
    """
    path, report = root / name, root / REPORT
    if _as_generated(root, name).is_file() or not (path.is_file() and report.is_file()):
        return is_edited(root, name)
    return path.stat().st_mtime_ns > report.stat().st_mtime_ns


def put_in_place(draft: Path, root: Path, name: str, earlier_runs: Sequence[Path]) -> bool:
    """Installs the generator's `draft` as the file `name`, with the user's edits. Returns True if the file changed.

    A run that starts from one of the `earlier_runs` takes over that run's edits. A file that would stay the same is not
    touched, because the token cache and the scores go by its modification time.
    """
    path, generated = root / name, _as_generated(root, name)
    edited_in = next((run for run in (root, *earlier_runs) if (run / name).is_file()), root)
    result = path.with_name(f".{path.name}.edited")
    try:
        if not _may_be_edited(edited_in, name):
            shutil.copyfile(draft, result)
        else:
            before = _as_generated(edited_in, name)
            _apply(before if before.is_file() else draft, draft, edited_in / name, result)
            log.info("%s has edits of yours, and they are kept", path)
        if is_new := not (path.exists() and filecmp.cmp(result, path, shallow=False)):
            _replace(result, path)
        if not (generated.is_file() and filecmp.cmp(draft, generated, shallow=False)):
            _replace(draft, generated)
    finally:
        result.unlink(missing_ok=True)
    return is_new


def _apply(before: Path, after: Path, edited: Path, result: Path) -> None:
    """Writes `edited` to `result`, with the changes that the generator has made between `before` and `after`."""
    if filecmp.cmp(before, after, shallow=False):
        shutil.copyfile(edited, result)
        return
    old, new = ({_hash(line) for line in _lines(file)} for file in (before, after))
    dropped, added = old - new, new - old
    with result.open("w", encoding="utf-8", errors="surrogateescape") as file:
        for line in _lines(edited):
            added.discard(_hash(line))
            if _hash(line) not in dropped:
                print(line, file=file)
        for line in _lines(after):
            if _hash(line) in added:
                print(line, file=file)


def _lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        yield from filter(None, map(str.strip, file))


def _hash(line: str) -> int:
    return xxhash.xxh3_64_intdigest(line.encode(errors="surrogateescape"))


def _as_generated(root: Path, name: str) -> Path:
    return root / SYNTHETIC / ".as-generated" / Path(name).stem


def _replace(draft: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    sync(draft)
    os.replace(draft, path)
    sync(path.parent)

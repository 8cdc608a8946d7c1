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
    """Release 0.1 kept no second copy. It wrote the report after the files, so a newer file has been changed."""
    path, report = root / name, root / REPORT
    if _as_generated(root, name).is_file() or not (path.is_file() and report.is_file()):
        return is_edited(root, name)
    return path.stat().st_mtime_ns > report.stat().st_mtime_ns


def put_in_place(draft: Path, root: Path, name: str, earlier_runs: Sequence[Path]) -> bool:
    """Makes the generator's `draft` the file `name`, with the user's edits. True if that has changed the file.

    A run that starts from one of the `earlier_runs` takes over that run's edits. A file that would stay the same is
    left alone, since its time tells the token cache and the scores that it has.
    """
    path, generated = root / name, _as_generated(root, name)
    edited_in = next((each for each in (root, *earlier_runs) if (each / name).is_file()), root)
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
    """Writes `edited` without the lines that the generator has dropped since `before`, and with those it has added."""
    if filecmp.cmp(before, after, shallow=False):
        shutil.copyfile(edited, result)
        return
    old, new = ({_hash(line) for line in _lines(each)} for each in (before, after))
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

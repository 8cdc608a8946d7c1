"""Reads a file, compressed or not, as text or as JSON rows, without holding the whole file in memory."""

import bz2
import gzip
import io
import json
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from regraft.core.errors import InputError
from regraft.core.settings import COMPRESSIONS

MAX_RECORD_CHARACTERS = 50_000_000
NOT_UNICODE = "is not valid UTF-8. Save the file as UTF-8"
OTHER_ENCODING = f"{NOT_UNICODE}, or give the source its `encoding`, such as cp1252 for what Windows calls ANSI"
_TEXT_PIECE = 1 << 20
_MANUAL_SECTION = re.compile(r"\.[1-9](p|pm|perl|posix|ssl|tcl|tk|x|const|type|head)?")


def kind_of(path: Path) -> str:
    """Returns a file's suffix in lower case, without the suffix of any compression. For a man page it is `.man`."""
    suffix = Path(path.stem if path.suffix.lower() in COMPRESSIONS else path.name).suffix.lower()
    return ".man" if _MANUAL_SECTION.fullmatch(suffix) else suffix


def open_bytes(path: Path) -> IO[bytes]:
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd}
    file: IO[bytes] = openers.get(path.suffix.lower(), open)(path, "rb")
    return file


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[IO[str]]:
    """Opens a file as text. With no `encoding`, its first bytes decide between UTF-8, UTF-16 and UTF-32."""
    with open_bytes(path) as raw:
        encoding = encoding or json.detect_encoding(raw.read(4))
    with open_bytes(path) as raw:
        # Bytes that do not decode become lone surrogates, so that the record that holds them can be named.
        yield io.TextIOWrapper(raw, encoding, errors="surrogateescape")


def _open_zstd(path: Path, _mode: str) -> Any:
    """Opens a zstd file through Arrow, which raises if the file was cut off. The zstandard package would not."""
    import pyarrow

    return pyarrow.input_stream(str(path), compression="zstd")


def text_pieces(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str, bool]]:
    """Yields a text file in pieces that end with a line.

    Each piece comes as the number of its first line, its text, and whether more pieces follow.
    """
    with open_text(path, encoding) as file:
        line, piece = 1, file.read(_TEXT_PIECE) + file.readline(_TEXT_PIECE)
        while piece:
            following = file.read(_TEXT_PIECE) + file.readline(_TEXT_PIECE)
            yield line, piece, bool(following)
            line, piece = line + piece.count("\n"), following


def json_rows(path: Path, encoding: str | None = None) -> Iterator[tuple[str, Any]]:
    """Yields each row of a JSONL file or a JSON array, with its place.

    For a line that does not parse, the row is a ValueError.
    """
    with open_text(path, encoding) as file:
        is_first = True
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
            place = f"{path}, line {number}"
            if len(line) > MAX_RECORD_CHARACTERS:
                raise InputError(
                    f"{place}: is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. Split the record."
                )
            if not (line := line.strip().strip("\ufeff\x1a\0")):  # Files that were joined keep their byte order marks.
                continue
            if is_first and line.startswith("["):
                yield from _json_array(path, line + file.read(MAX_RECORD_CHARACTERS))
                return
            is_first = False
            try:
                row = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "it nests too deeply")
                row = ValueError(f"is not JSON ({cause}). JSONL has one whole object on each line")
            yield place, row


def _json_array(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    try:
        rows = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: starts as one JSON array, and does not parse or is too large ({error}). "
            "Save it as JSONL: one object on each line."
        ) from None
    for number, row in enumerate(rows, 1):
        yield f"{path}, item {number}", row


def first_bad_character(text: str) -> int | None:
    """Returns the position of the first character that is not valid Unicode, or None if there is none."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None

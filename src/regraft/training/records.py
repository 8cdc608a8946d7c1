"""Reads a data source's records. Preflight and the trainer use the same reader, so they agree on what is bad."""

import bz2
import glob
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from regraft.config_files import encoding_of
from regraft.errors import InputError
from regraft.formatting import few
from regraft.settings import COMPRESSIONS, DATA_SUFFIXES
from regraft.training.settings import DataSettings, DataSource

MAX_RECORD_CHARACTERS = 50_000_000
_TEXT_PIECE = 1 << 20

Messages = list[dict[str, Any]]


class Record(NamedTuple):
    """`content` is None if the record is bad, and `problem` then says why."""

    place: str
    content: str | Messages | None
    problem: str | None = None
    continues: bool = False  # The next record is more of the same document.


def files_of(source: DataSource) -> list[Path]:
    """Empty for a hub data set."""
    path = Path(source.path)
    if not path.is_absolute():
        return []
    if path.is_dir():
        visible = (each for each in path.rglob("*") if not any(p.startswith(".") for p in each.relative_to(path).parts))
        files = [each for each in visible if each.suffix.lower() in DATA_SUFFIXES and each.stem.lower() != "readme"]
    else:
        files = [path] if path.exists() else list(map(Path, glob.glob(source.path, recursive=True)))
    if not (files := sorted(each for each in files if each.is_file())):
        raise InputError(f"{path}: no data file is there. Check the path; it is relative to the config file.")
    return files


def read_records(source: DataSource, settings: DataSettings, *, streaming: bool = False) -> Iterator[Record]:
    fields = (source.text_field or settings.text_field, settings.messages_field)
    files = files_of(source)
    if not files:
        yield from _hub_records(source, fields, streaming)
    for path in files:
        kind = Path(path.stem if path.suffix.lower() in COMPRESSIONS else path.name).suffix.lower()
        readers = {".parquet": _parquet, ".txt": _text, ".text": _text, ".md": _text}
        if kind not in (*DATA_SUFFIXES, ""):
            raise InputError(f"{path}: regraft reads JSONL, Parquet and text files, not {kind}. Convert or rename it.")
        try:
            yield from readers.get(kind, _json_lines)(path, fields)
        except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"{path}: cannot be read to its end ({error}). Copy it again.") from None


@contextmanager
def _opened(path: Path) -> Iterator[IO[str]]:
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd}
    opener = openers.get(path.suffix.lower(), open)
    with opener(path, "rb") as raw:
        encoding = encoding_of(raw.read(4))
    with opener(path, "rb") as raw:
        # Bytes that are not UTF-8 become lone surrogates, so that the record that holds them can be named.
        yield io.TextIOWrapper(raw, encoding, errors="surrogateescape")


def _open_zstd(path: Path, _mode: str) -> Any:
    """Through Arrow, which notices a file that was cut off. The zstandard package just ends there."""
    import pyarrow

    return pyarrow.input_stream(str(path), compression="zstd")


def _text(path: Path, _fields: tuple[str, str]) -> Iterator[Record]:
    """One document, in pieces that end with a line."""
    with _opened(path) as file:
        line, piece = 1, file.read(_TEXT_PIECE) + file.readline(_TEXT_PIECE)
        while piece:
            following = file.read(_TEXT_PIECE) + file.readline(_TEXT_PIECE)
            if (bad := first_bad_character(piece)) is not None:
                yield Record(f"{path}, line {line + piece.count(chr(10), 0, bad)}", None, NOT_UNICODE)
            else:
                yield Record(f"{path}, line {line}", piece, continues=bool(following))
            line, piece = line + piece.count("\n"), following


def _json_lines(path: Path, fields: tuple[str, str]) -> Iterator[Record]:
    for place, row in json_rows(path):
        yield Record(place, None, str(row)) if isinstance(row, ValueError) else _record(place, row, fields)


def json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row with its place. A line that does not parse gives a ValueError as its row."""
    with _opened(path) as file:
        is_first = True
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
            place = f"{path}, line {number}"
            if len(line) > MAX_RECORD_CHARACTERS:
                raise InputError(
                    f"{place}: is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it."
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


def _parquet(path: Path, fields: tuple[str, str]) -> Iterator[Record]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        columns = [name for name in fields if name in file.schema_arrow.names] or None
        rows = (row for batch in file.iter_batches(1024, columns=columns) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield _record(f"{path}, row {number}", row, fields)


def _hub_records(source: DataSource, fields: tuple[str, str], streaming: bool) -> Iterator[Record]:
    import datasets

    repository, _, revision = source.path.partition("@")
    try:
        rows = datasets.load_dataset(
            repository, source.name, split=source.split, revision=revision or None, streaming=streaming
        )
        for number, row in enumerate(rows, 1):
            yield _record(f"{source.path}, row {number}", row, fields)
    except Exception as error:  # The library raises many kinds.
        raise InputError(
            f"{source.path}: no such file, and the hub cannot serve it as a data set ({error}). "
            "Check the name, the split, the network and HF_TOKEN."
        ) from None


NOT_UNICODE = "is not valid UTF-8. Save the file as UTF-8"


def first_bad_character(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _record(place: str, row: Any, fields: tuple[str, str]) -> Record:
    text_field, messages_field = fields
    if not isinstance(row, dict):
        return Record(place, None, f'is not an object. Write {{"{text_field}": "…"}}')
    content = row.get(messages_field) or row.get(text_field)
    if row.get(messages_field):
        problem = _messages_problem(content, messages_field)
    elif text_field in row:
        problem = None if isinstance(content, str) else f"its `{text_field}` is not text. Mend or remove the record"
    else:
        problem = f"has no `{text_field}` or `{messages_field}`, only {few(row, 6) or 'nothing'}. Set data.text_field"
    if problem:
        return Record(place, None, problem)
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)
    return Record(place, content) if first_bad_character(text) is None else Record(place, None, NOT_UNICODE)


def _messages_problem(messages: Any, field: str) -> str | None:
    if not isinstance(messages, list):
        return f"its `{field}` is not a list of turns"
    for number, turn in enumerate(messages, 1):
        has_role = isinstance(turn, dict) and isinstance(turn.get("role"), str)
        if not has_role or not (isinstance(turn.get("content"), str) or turn.get("tool_calls")):
            return f"turn {number} needs a `role` and a `content`, both text"
    return None if any(turn["role"] == "assistant" for turn in messages) else "has no assistant turn to learn from"

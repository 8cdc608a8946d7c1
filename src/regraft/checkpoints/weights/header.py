"""Reads and writes the header of a safetensors file.

The safetensors library is not used, because it can neither write a file piece by piece nor tell a tensor's offset.
"""

import json
import math
import threading
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from itertools import pairwise
from json.encoder import encode_basestring_ascii
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from cachetools import LRUCache, cached

from regraft.checkpoints.weights.dtypes import BY_NAME, DType
from regraft.checkpoints.weights.tensors import Shape, SourceFile, StoredTensor
from regraft.core.errors import InputError

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
MAX_TENSORS = 500_000  # Memory grows with the number of tensors, though not with their size.
_MAX_AXES = 32
_REMEMBERED_HEADER_BYTES = 16_000_000  # Enough for the headers of about 130,000 tensors.
_METADATA = "__metadata__"

# A tensor's name, dtype and shape, then its first byte and its end, counted from the end of the header.
_Entry = tuple[str, DType, Shape, int, int]


class _Layout(NamedTuple):
    entries: list[_Entry]
    data_size: int
    metadata: dict[str, str]
    header_size: int


class _UnknownDTypeError(Exception):
    pass


def encode_header(entries: Iterable[tuple[str, DType, Shape]], metadata: Mapping[str, str]) -> bytes:
    @cache
    def layout(dtype: DType, shape: Shape) -> tuple[str, int]:
        return f'"dtype":"{dtype.name}","shape":{_compact(shape)}', math.prod(shape) * dtype.size

    parts, offset = [f'"{_METADATA}":{_compact(dict(metadata))}'], 0
    for name, dtype, shape in entries:
        about, size = layout(dtype, shape)
        parts.append(f'{encode_basestring_ascii(name)}:{{{about},"data_offsets":[{offset},{offset + size}]}}')
        offset += size
    text = f"{{{','.join(parts)}}}".encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _compact(content: object) -> str:
    return json.dumps(content, separators=(",", ":"))


def refuse_too_many(path: object, count: int) -> None:
    if count > MAX_TENSORS:
        raise InputError(f"{path}: has {count:,} tensors, and the limit is {MAX_TENSORS:,}. Is it the right file?")


def read_safetensors(file: SourceFile) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Returns the tensors and the metadata of a safetensors file. No values are read yet.

    Raises InputError unless the header is valid and accounts for every byte of the file.
    """
    raw = _header_of(file)
    count, start = raw.count(b'"data_offsets"'), 8 + len(raw)
    refuse_too_many(file.path, count)
    try:
        entries, data_size, metadata, _ = _layout(raw, count)
    except ValueError as error:
        raise _damaged(file, str(error)) from None
    except _UnknownDTypeError as error:
        raise InputError(f"{file.path}: {error}, which cannot be grafted. Use bf16 weights.") from None
    if (end := start + data_size) != file.size:
        state = "truncated" if file.size < end else "too long"
        raise _damaged(file, f"it is {state}: its header describes {end:,} bytes and it has {file.size:,}")
    tensors = {name: StoredTensor(dtype, shape, file, start + begin) for name, dtype, shape, begin, _ in entries}
    return tensors, dict(metadata)


def _header_of(file: SourceFile) -> bytes:
    start = bytes(file.read(0, min(file.size, 64)))
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{file.path}: a Git LFS pointer, not weights. Run `git lfs pull`.")
    if file.size < 8:
        raise _damaged(file, f"it is truncated to {file.size} bytes")
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise _damaged(file, f"its header would have {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    if 8 + length > file.size:
        raise _damaged(file, "it is truncated inside its header")
    return bytes(file.read(8, length))


@cached(LRUCache(_REMEMBERED_HEADER_BYTES, attrgetter("header_size")), lock=threading.Lock())
def _layout(raw: bytes, count: int) -> _Layout:
    """Parses a safetensors header into each tensor's name, dtype, shape and offsets. Raises ValueError if malformed.

    The result is cached, because a model's checkpoints, base and instruct model often have equal headers.
    """
    try:
        header = json.loads(raw.decode())
        if isinstance(header, dict) and len(header) - (_METADATA in header) != count:
            json.loads(
                raw.decode(), object_pairs_hook=_without_duplicates
            )  # This is slow, so it runs only if in doubt.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its header does not parse ({error})") from None
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    metadata = header.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict):
        raise ValueError("its metadata is not a JSON object")
    entries, filled = list(map(_entry, header, header.values())), 0
    for name, _, _, begin, end in sorted(entries, key=itemgetter(3, 4)):
        if begin != filled:
            raise ValueError(f"{name} does not start where the tensor before it ends")
        filled = end
    return _Layout(entries, filled, metadata, len(raw))


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) != len(pairs):
        names = sorted(name for name, _ in pairs)
        raise ValueError(f"{next(a for a, b in pairwise(names) if a == b)} is named twice")
    return found


def _entry(name: str, entry: Any) -> _Entry:
    try:
        dtype_name, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        is_sound = type(shape) is list and type(begin) is type(end) is int and 0 <= begin <= end < 1 << 63
        kind = _kind(dtype_name, *shape) if is_sound else None
    except (KeyError, TypeError, ValueError):
        kind = None
    if kind is None:
        raise ValueError(f"the header's entry for {name} is malformed")
    dtype, axes, count = kind
    if dtype is None:
        raise _UnknownDTypeError(f"{name} has the dtype {dtype_name}")
    if count * dtype.size != end - begin:
        raise ValueError(f"the shape of {name} does not fit its {end - begin:,} bytes")
    return name, dtype, axes, begin, end


@lru_cache(maxsize=1024, typed=True)
def _kind(dtype_name: object, *shape: int) -> tuple[DType | None, Shape, int] | None:
    """Returns the dtype, shape and number of values of a tensor in a safetensors header, or None if malformed.

    The result is cached, because the tensors of many experts have the same dtype and shape.
    """
    is_shape = len(shape) <= _MAX_AXES and all(type(size) is int and 0 <= size < 1 << 63 for size in shape)
    return (BY_NAME.get(dtype_name), shape, math.prod(shape)) if is_shape and type(dtype_name) is str else None


def _damaged(file: SourceFile, cause: str) -> InputError:
    return InputError(f"{file.path}: not a whole safetensors file: {cause}. Copy or download it again.")

"""The safetensors header. The library can neither write piece by piece nor tell offsets, so we do both."""

import json
import math
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import pairwise
from json.encoder import encode_basestring_ascii
from operator import attrgetter
from typing import Any

from regraft.errors import InputError
from regraft.weights.dtypes import BY_NAME, DType
from regraft.weights.tensors import Shape, SourceFile, StoredTensor

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
MAX_TENSORS = 500_000  # Memory grows with their number, though not with their size.
_MAX_AXES = 32
_METADATA = "__metadata__"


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
    """The tensors and the metadata of a file whose header is sound and accounts for every byte."""
    length, header = _parse(file)
    metadata = header.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict):
        raise _damaged(file, "its metadata is not a JSON object")
    end = 8 + length
    tensors = {name: _tensor(file, name, entry, end) for name, entry in header.items()}
    for tensor in sorted(tensors.values(), key=attrgetter("offset", "count")):
        if tensor.offset != end:
            name = next(name for name, each in tensors.items() if each is tensor)
            raise _damaged(file, f"{name} does not start where the tensor before it ends")
        end += tensor.count * tensor.dtype.size
    if end != file.size:
        state = "truncated" if file.size < end else "too long"
        raise _damaged(file, f"it is {state}: its header describes {end:,} bytes and it has {file.size:,}")
    return tensors, metadata


def _parse(file: SourceFile) -> tuple[int, dict[str, Any]]:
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
    raw = file.read(8, length)
    refuse_too_many(file.path, entries := raw.count(b'"data_offsets"'))
    try:
        header = json.loads(raw.decode())
        if isinstance(header, dict) and len(header) - (_METADATA in header) != entries:
            json.loads(raw.decode(), object_pairs_hook=_without_duplicates)  # Twice as slow, so only if in doubt.
    except (ValueError, RecursionError) as error:
        raise _damaged(file, f"its header does not parse ({error})") from None
    if not isinstance(header, dict):
        raise _damaged(file, "its header is not a JSON object")
    return length, header


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) != len(pairs):
        names = sorted(name for name, _ in pairs)
        raise ValueError(f"{next(a for a, b in pairwise(names) if a == b)} is named twice")
    return found


def _tensor(file: SourceFile, name: str, entry: Any, data_start: int) -> StoredTensor:
    try:
        dtype_name, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        sound = type(dtype_name) is str and type(shape) is list and len(shape) <= _MAX_AXES
        for number in (*shape, begin, end):
            sound = sound and type(number) is int and 0 <= number < 1 << 63
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound:
        raise _damaged(file, f"the header's entry for {name} is malformed")
    if dtype_name not in BY_NAME:
        raise InputError(f"{file.path}: {name} has the dtype {dtype_name}, which cannot be grafted. Use bf16 weights.")
    tensor = StoredTensor(BY_NAME[dtype_name], tuple(shape), file, data_start + begin)
    if tensor.count * tensor.dtype.size != end - begin:
        raise _damaged(file, f"the shape of {name} does not fit its {end - begin:,} bytes")
    return tensor


def _damaged(file: SourceFile, cause: str) -> InputError:
    return InputError(f"{file.path}: not a whole safetensors file: {cause}. Copy or download it again.")

"""Reads what `torch.save` wrote, without torch and without running anything that the file names."""

import io
import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from regraft.checkpoints.weights.dtypes import BY_NAME, BY_TORCH_NAME, DType
from regraft.checkpoints.weights.tensors import Shape, SourceFile, StoredTensor, Tensor
from regraft.checkpoints.weights.views import StridedView
from regraft.core.errors import InputError

MAX_PICKLE_BYTES = 100_000_000
MAX_METADATA_BYTES = 2_000_000_000  # A distributed checkpoint lists every chunk of every rank.
_TRAINERS_PACKAGES = ("torch", "deepspeed", "megatron", "transformers", "numpy", "collections", "copyreg", "_codecs")
_PLAIN_BUILTINS = (
    "set",
    "frozenset",
    "dict",
    "list",
    "tuple",
    "int",
    "float",
    "complex",
    "bytearray",
    "slice",
    "getattr",
)
_SUBCLASS = "torch._utils._rebuild_wrapper_subclass"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    f"{kind}Storage": BY_NAME[name]
    for kind, name in (
        *(("BFloat16", "BF16"), ("Half", "F16"), ("Float", "F32"), ("Double", "F64"), ("Bool", "BOOL")),
        *(("Byte", "U8"), ("Char", "I8"), ("Short", "I16"), ("Int", "I32"), ("Long", "I64"), ("Untyped", "U8")),
    )
}


class NeedsCodeError(InputError):
    """A pickle could be read only by running a function or class that it names, which regraft never does."""


class Inert:
    """Stands in for a pickled object whose class regraft does not load, so that none of the class's code runs.

    It only holds the arguments and the state that the pickle gives it.
    """

    name = ""  # The name of the class that this stands in for, with its module.
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: object, **options: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        """Ignores an item, so that this can stand in for a subclass of dict."""

    def extend(self, items: object) -> None:
        """Ignores items, so that this can stand in for a subclass of list."""


class _Window(io.RawIOBase):
    """Part of a file as a stream, with a position of its own."""

    def __init__(self, file: SourceFile, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self._size - self._position), 0)
        self._file.read_into(self._start + self._position, memoryview(buffer)[:count])
        self._position += count
        return count


class _Storage(NamedTuple):
    key: str
    dtype: DType
    size: int


class _Layout(NamedTuple):
    storage: _Storage
    dtype: DType
    offset: int
    shape: Shape
    strides: Shape


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], file: SourceFile, stand_ins: bool) -> None:
        super().__init__(stream)
        self._file, self._stand_ins = file, stand_ins
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        # New function objects for each file, because a pickle can set attributes on what it is handed.
        allowed: dict[str, Callable[..., object]] = {
            "collections.OrderedDict": OrderedDict,
            "torch.Size": tuple,
            "torch._utils._rebuild_tensor_v2": lambda storage, offset, shape, strides, *_: _Layout(
                storage, storage.dtype, offset, shape, strides
            ),
            "torch._utils._rebuild_tensor_v3": lambda storage, offset, shape, strides, _grad, _hooks, dtype, *_: (
                _Layout(storage, dtype, offset, shape, strides)
            ),
            # A tensor with attributes. `rebuild` can only be something from this list.
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, _type, arguments, state: _with_state(
                rebuild(*arguments), state
            ),
            "torch.Tensor": lambda: None,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
        }
        if found := allowed.get(f"{module}.{name}"):
            return found
        if module in ("torch", "torch.storage") and (dtype := _STORAGE_DTYPES.get(name) or BY_TORCH_NAME.get(name)):
            return dtype
        if self._stand_ins and _describes_data(module, name):
            return type("Inert", (Inert,), {"name": f"{module}.{name}"})
        raise NeedsCodeError(
            f"{self._file.path}: this pickle needs to run {module}.{name} in order to load, and regraft runs no code "
            "from a model's files. "
            "Save the weights as safetensors, or as a plain state dict."
        )

    def persistent_load(self, saved: Any) -> _Storage:
        _, dtype, key, _, count, *_ = saved
        return self.storages.setdefault(key, _Storage(key, dtype, count * dtype.size))


def _with_state(rebuilt: Any, state: Any) -> Any:
    """Returns an unpickled tensor. If it is the `Inert` stand-in for a tensor subclass, `state` is first stored in it.

    DTensor keeps its values among those attributes, some of which may be in `__slots__`.
    """
    if isinstance(rebuilt, Inert):
        parts = state if isinstance(state, tuple) else (state,)
        rebuilt.state = {key: value for part in parts for key, value in (part or {}).items()}
    return rebuilt


def _describes_data(module: str, name: str) -> bool:
    """True if a class or function that a pickle names is one that a trainer might save, and so can be given a stand-in.

    The named code is never run, whatever the answer. But a file that calls `os.system` was not written by a trainer,
    and is refused.
    """
    package = module.partition(".")[0]
    is_class = name.rpartition(".")[2].lstrip("_")[:1].isupper() and package != "subprocess"
    return is_class or package in _TRAINERS_PACKAGES or name in _PLAIN_BUILTINS


def read_pickle(path: Path) -> Any:
    """Returns the content of a pickle file without running its code: objects of unknown classes become `Inert`."""
    file = SourceFile(path)
    if file.size > MAX_METADATA_BYTES:
        raise InputError(f"{path}: is over the limit of {MAX_METADATA_BYTES:,} bytes. Is it the right file?")
    with _explaining_damage(file):
        return _Unpickler(io.BytesIO(file.read(0, file.size)), file, stand_ins=True).load()


def read_torch_file(file: SourceFile, *, stand_ins: bool = False, start: int = 0, size: int | None = None) -> Any:
    """Returns the object that `torch.save` wrote, with each tensor as a `Tensor` that reads its values on demand.

    `start` and `size` select one part of the file. An object of a class that is not known to be safe raises
    NeedsCodeError or, with `stand_ins`, is replaced by an `Inert`, which only holds the object's state.
    """
    with _explaining_damage(file):
        stream = io.BufferedReader(_Window(file, start, file.size if size is None else size))
        reader = _read_zip if stream.peek(2).startswith(b"PK") else _read_legacy
        content, extents = reader(stream, file, stand_ins)
        return _with_tensors(content, file, {key: (start + at, length) for key, (at, length) in extents.items()}, {})


@contextmanager
def _explaining_damage(file: SourceFile) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError):
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(
            f"{file.path}: not a whole torch file: it is truncated or corrupt ({error}). Copy or download it again."
        ) from None


def is_whole_torch_file(file: SourceFile) -> bool:
    """True if torch.save finished writing the file. The zip's directory is the last thing that it writes."""
    import zipfile

    try:
        with zipfile.ZipFile(io.BufferedReader(_Window(file, 0, file.size))) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False


_Extents = dict[str, tuple[int, int]]  # Each storage's offset and size in the file.


def _read_zip(stream: IO[bytes], file: SourceFile, stand_ins: bool) -> tuple[Any, _Extents]:
    import zipfile  # zipfile is slow to import, and a graft of safetensors does not need it.

    with zipfile.ZipFile(stream) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.header_offset < 0 for member in members.values()):
            raise ValueError("its directory points outside the file")
        if members["data.pkl"].file_size > MAX_PICKLE_BYTES:
            raise InputError(
                f"{file.path}: its pickle is over the limit of {MAX_PICKLE_BYTES:,} bytes. "
                "Save the model in several smaller files, or as safetensors."
            )
        if "byteorder" in members and archive.open(members["byteorder"]).read(8) != b"little":
            raise InputError(f"{file.path}: saved on a big-endian machine. Save it as safetensors.")
        unpickler = _Unpickler(io.BytesIO(archive.read(members["data.pkl"])), file, stand_ins)
    content = unpickler.load()
    extents = {}
    for key in unpickler.storages:
        member = members[f"data/{key}"]
        if member.compress_type != zipfile.ZIP_STORED:
            raise InputError(f"{file.path}: was compressed after torch wrote it. Load and save it again with torch.")
        stream.seek(member.header_offset)
        signature, name_length, extra_length = struct.unpack("<4s22xHH", stream.read(30))
        if signature != b"PK\x03\x04":
            raise ValueError(f"{member.filename} is not where the directory says")
        extents[key] = (member.header_offset + 30 + name_length + extra_length, member.file_size)
    return content, extents


def _read_legacy(stream: IO[bytes], file: SourceFile, stand_ins: bool) -> tuple[Any, _Extents]:
    """Reads a file that `torch.save` wrote before torch 1.6: five pickles, then each storage after its length."""
    unpicklers = [_Unpickler(stream, file, stand_ins) for _ in range(5)]
    if unpicklers[0].load() != _LEGACY_MAGIC:
        raise ValueError("it does not start like a torch file")
    _, _, content, keys = (unpickler.load() for unpickler in unpicklers[1:])
    offset, extents = stream.tell(), {}
    for key in keys:
        size = unpicklers[3].storages[key].size
        extents[key] = (offset + 8, size)
        offset += 8 + size
    return content, extents


def _with_tensors(content: Any, file: SourceFile, extents: _Extents, seen: dict[int, Any]) -> Any:
    if isinstance(content, _Layout):
        return _tensor(content, file, *extents[content.storage.key])
    if isinstance(content, Inert) and content.name == _SUBCLASS and isinstance(content.state, dict):
        content.state.update(_with_tensors(content.state, file, extents, seen))
    if not isinstance(content, dict | list):
        return content
    # A pickle can name one dict many times; visiting each once keeps the work in proportion to the file.
    if id(content) not in seen and isinstance(content, list):
        seen[id(content)] = [_with_tensors(value, file, extents, seen) for value in content]
    elif id(content) not in seen and isinstance(content, dict):
        seen[id(content)] = {key: _with_tensors(value, file, extents, seen) for key, value in content.items()}
    return seen[id(content)]


def _tensor(layout: _Layout, file: SourceFile, start: int, size: int) -> Tensor:
    _, dtype, offset, shape, strides = layout
    if not all(type(number) is int and number >= 0 for number in (offset, *shape, *strides)):
        raise ValueError("a tensor's shape is malformed")
    last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if start + size > file.size or (all(shape) and (last + 1) * dtype.size > size):
        raise ValueError("a tensor reaches past the end of its data")
    return StridedView(StoredTensor(dtype, (size // dtype.size,), file, start), offset, tuple(shape), tuple(strides))

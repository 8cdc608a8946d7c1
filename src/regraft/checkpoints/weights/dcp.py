"""Reads torch's distributed checkpoints, whose `.metadata` locates every chunk in the ranks' files."""

import math
from contextlib import nullcontext, suppress
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from regraft.checkpoints.weights.dtypes import DType
from regraft.checkpoints.weights.pickles import read_pickle, read_torch_file
from regraft.checkpoints.weights.tensors import Shape, SourceFile, Tensor
from regraft.checkpoints.weights.views import Concatenation
from regraft.core.errors import InputError

METADATA = ".metadata"
# The subfolders in which accelerate, Trainer and many hand-written loops put the model's checkpoint.
MODEL_FOLDERS = ("", "pytorch_model_fsdp_0", "model")


def metadata_folder(folder: Path) -> Path | None:
    """Returns the folder that holds the model's torch distributed checkpoint: `folder`, a usual subfolder, or None.

    A folder that has shards and no `.metadata` file yet counts too, so that the error about the missing `.metadata` can
    name that folder.
    """
    candidates = (folder / name for name in MODEL_FOLDERS)
    return next((path for path in candidates if (path / METADATA).is_file() or any(path.glob("*.distcp"))), None)


class Blob:
    """One value in a torch distributed checkpoint: a range of bytes in a rank's file, unpickled on first use."""

    def __init__(self, file: SourceFile, offset: int, length: int) -> None:
        if offset + length > file.size:
            raise InputError(
                f"{file.path}: is truncated: {METADATA} has data up to byte {offset + length:,}. Copy it again."
            )
        self.file, self._offset, self._length = file, offset, length

    @cached_property
    def content(self) -> Any:
        return read_torch_file(self.file, stand_ins=True, start=self._offset, size=self._length)


class _Chunk(Tensor):
    """The part of a tensor that one rank saved in a torch distributed checkpoint.

    Its bytes are parsed only when they are first read, because most chunks are the optimizer's and are never needed.
    """

    def __init__(self, dtype: DType, corner: Shape, shape: Shape, blob: Blob) -> None:
        super().__init__(dtype, shape, blob.file.path)
        self.corner, self._blob = corner, blob

    def read_into(self, start: int, buffer: memoryview) -> None:
        stored = self._blob.content
        if not isinstance(stored, Tensor) or (stored.dtype, stored.count) != (self.dtype, self.count):
            raise InputError(
                f"{self.origin}: a chunk is not what {METADATA} says: this part of a tensor has another dtype or "
                "size. Are the checkpoint's files all from one save?"
            )
        stored.read_into(start, buffer)


def read_dcp(folder: Path) -> dict[str, Any]:
    """Returns the state dict of the torch distributed checkpoint in `folder`, nested as it was saved.

    No values are read yet. Each tensor is a `Tensor`, which reads its values on demand. Any other saved object is a
    `Blob`, whose `content` unpickles the object.
    """
    if not (folder / METADATA).is_file():
        raise InputError(
            f"{folder}: has no {METADATA}, which torch writes last. The save did not finish. "
            "Wait for it, or use another checkpoint."
        )
    try:
        return _read(folder, read_pickle(folder / METADATA).state)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{folder / METADATA}: does not describe whole tensors ({type(error).__name__}: {error}). "
            "Copy the checkpoint again, or convert it with torch's dcp_to_torch_save."
        ) from None


def _read(folder: Path, metadata: dict[str, Any]) -> dict[str, Any]:
    present, files = {path.name for path in folder.iterdir()}, {}
    blobs = {}
    for index, place in ((key.state, value.state) for key, value in metadata["storage_data"].items()):
        name = place["relative_path"]
        if name not in present:
            raise InputError(f"{folder / name}: this rank's shard is missing. Copy it from the node that wrote it.")
        if place.get("transform_descriptors") or not name.endswith(".distcp"):
            raise ValueError("its data is compressed, or not in torch.save's format")
        if name not in files:
            files[name] = SourceFile(folder / name)
        blobs[index["fqn"], index.get("offset")] = Blob(files[name], place["offset"], place["length"])

    nested: dict[str, Any] = {}
    paths = metadata.get("planner_data") or {}
    for name, entry in metadata["state_dict_metadata"].items():
        *parents, key = paths.get(name, [name])
        section = nested
        for parent in parents:
            section = section.setdefault(parent, {})
        # Megatron cuts its optimizer's tensors in ways of its own, and regraft never reads them.
        with suppress(ValueError) if "optimizer" in name else nullcontext():
            section[key] = _tensor(name, entry.state, blobs) if entry.state else blobs[name, None]
    return nested


def _tensor(name: str, entry: dict[str, Any], blobs: dict[tuple[str, Any], Blob]) -> Tensor | None:
    properties = entry["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if not isinstance(dtype, DType):  # A complex or quantised tensor is no weight that regraft reads.
        return None
    places = sorted((chunk.state["offsets"], chunk.state["sizes"]) for chunk in entry["chunks"])
    chunks = [_Chunk(dtype, corner, shape, blobs[name, corner]) for corner, shape in places]
    whole = _tiled([chunk for chunk in chunks if chunk.count], 0) if math.prod(entry["size"]) else chunks[0]
    if whole.shape != entry["size"]:
        raise ValueError(f"the chunks of {name} do not cover it")
    return whole


def _tiled(chunks: list[_Chunk], axis: int) -> Tensor:
    """Joins the chunks that the ranks saved of one tensor into the whole tensor.

    The chunks must be sorted by their offsets in the tensor, and have equal offsets on the axes before `axis`.
    """
    if axis == len(chunks[0].shape):
        return chunks[0]
    parts: list[Tensor] = []
    reached = 0
    for start, group in groupby(chunks, lambda chunk: chunk.corner[axis]):
        parts.append(_tiled(list(group), axis + 1))
        shape = parts[-1].shape
        if start != reached or (shape[:axis], shape[axis + 1 :]) != (parts[0].shape[:axis], parts[0].shape[axis + 1 :]):
            raise ValueError("a tensor's chunks leave a gap, or overlap")
        reached += shape[axis]
    return parts[0] if len(parts) == 1 else Concatenation(parts, axis, (*shape[:axis], reached, *shape[axis + 1 :]))

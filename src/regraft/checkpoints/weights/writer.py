"""Computes tensors and writes them to safetensors files. Each thread computes, writes and hashes whole blocks."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

from regraft.checkpoints.weights.blocks import Advance, BlockWork, FileRecord, hash_blocks, record_of_bytes
from regraft.checkpoints.weights.compute import Computer
from regraft.checkpoints.weights.direct import open_blocks
from regraft.checkpoints.weights.fusing import fused
from regraft.checkpoints.weights.header import encode_header
from regraft.checkpoints.weights.recipe import OutputTensor
from regraft.core.errors import InputError
from regraft.core.storage import json_bytes, write_synced

SHARD_BYTES = 5_000_000_000


def write_weights(
    folder: Path,
    tensors: Sequence[OutputTensor],
    metadata: Mapping[str, str],
    new_computer: Callable[[], Computer],
    advance: Advance,
) -> dict[str, FileRecord]:
    """Writes and syncs `model.safetensors`, or shards and their index, and returns each file's size and hash."""
    shards = _split(tensors)
    if len(shards) == 1:
        return {
            "model.safetensors": _write_file(folder / "model.safetensors", tensors, metadata, new_computer, advance)
        }
    records = {}
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        records[name] = _write_file(folder / name, shard, metadata, new_computer, advance)
        weight_map |= {tensor.name: name for tensor in shard}
    index = json_bytes({"metadata": {"total_size": sum(tensor.size for tensor in tensors)}, "weight_map": weight_map})
    write_synced(folder / "model.safetensors.index.json", index)
    return records | {"model.safetensors.index.json": record_of_bytes(index)}


def _split(tensors: Sequence[OutputTensor]) -> list[list[OutputTensor]]:
    shards: list[list[OutputTensor]] = [[]]
    filled = 0
    for tensor in tensors:
        size = tensor.size
        if filled and filled + size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(tensor)
        filled += size
    return shards


def _write_file(
    path: Path,
    tensors: Sequence[OutputTensor],
    metadata: Mapping[str, str],
    new_computer: Callable[[], Computer],
    advance: Advance,
) -> FileRecord:
    # Widest dtype first: every value is then aligned, and none straddles two blocks.
    ordered = sorted(tensors, key=lambda tensor: -tensor.dtype.size)
    header = encode_header([(tensor.name, tensor.dtype, tensor.shape) for tensor in ordered], metadata)
    size, fill = (
        len(header) + sum(tensor.size for tensor in ordered),
        filler(header, list(fused(ordered, with_members=True))),
    )

    def new_worker() -> BlockWork:
        computer = new_computer()

        def write_block(offset: int, block: memoryview) -> None:
            try:
                fill(computer, offset, block)
            except InputError:
                # Computes the block again without joining tensors, so that the error names the right tensor.
                filler(header, ordered)(computer, offset, block)
                raise
            file.write(offset, block)

        return write_block

    with open_blocks(path, create=True) as file:
        file.reserve(size)
        record = hash_blocks(size, new_worker, advance)
        file.sync()
    return record


def filler(header: bytes, tensors: Sequence[OutputTensor]) -> Callable[[Computer, int, memoryview], None]:
    """Returns a function that computes the bytes at any offset of a file made of `header` and `tensors`."""
    starts = list(accumulate((tensor.size for tensor in tensors), initial=len(header)))

    def fill(computer: Computer, offset: int, block: memoryview) -> None:
        header_part = header[offset : offset + len(block)]
        block[: len(header_part)] = header_part
        position, end = offset + len(header_part), offset + len(block)
        while position < end:
            index = bisect_right(starts, position) - 1
            tensor, stop = tensors[index], min(end, starts[index + 1])
            first_value = (position - starts[index]) // tensor.dtype.size
            computer.fill(tensor, first_value, block[position - offset : stop - offset])
            position = stop

    return fill

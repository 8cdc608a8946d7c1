"""Writes an undo record's corrections, and checks that they rebuild the checkpoint's values.

The corrections are the differences between the checkpoint's values and the values predicted from its graft. Writing and
checking compute that prediction with different kernels, so a bug in either kernel makes the check fail.
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np

from regraft.checkpoints.weights.blocks import BLOCK_BYTES, BlockWork, process_blocks
from regraft.checkpoints.weights.compute import choose_kernel, scratch
from regraft.checkpoints.weights.corrections import CorrectionWriter
from regraft.checkpoints.weights.prediction_kernel import PredictionKernel
from regraft.checkpoints.weights.tensors import Tensors
from regraft.graft.undo import prediction
from regraft.graft.undo.prediction import Described, Filler
from regraft.graft.undo.rebuilding import Rebuilder

_THREADS = 4  # Each thread holds twice the buffers of a graft's thread.


def write_corrections(
    descriptor: int | None, described: Sequence[Described], own: Tensors, graft: Tensors, operands: dict[str, Tensors]
) -> int:
    """Writes how a checkpoint's values differ from those predicted from its graft, and returns the bytes written.

    These are the undo record's corrections. If `descriptor` is None, they are only measured, and nothing is written.
    """
    groups, kernel = dict(prediction.by_word_size(described)), PredictionKernel()
    blocks = {size: math.ceil(prediction.stream_bytes(group) / BLOCK_BYTES) for size, group in groups.items()}
    writer, first_block = CorrectionWriter(descriptor, sum(blocks.values())), 0

    def correcting(size: int, first: int, true: Filler, predicted: Filler) -> BlockWork:
        computer, buffer = prediction.computer(kernel), scratch(BLOCK_BYTES)

        def correct(offset: int, block: memoryview) -> None:
            true(computer, offset, block)
            predicted(computer, offset, guess := buffer[: len(block)])
            writer.add(first + offset // BLOCK_BYTES, size, block, guess)

        return correct

    for size, group in groups.items():
        fillers = prediction.truth(group, own), prediction.predictor(group, graft, operands)
        _over_blocks(prediction.stream_bytes(group), partial(correcting, size, first_block, *fillers))
        first_block += blocks[size]
    return writer.size


def compare_with_source(rebuilder: Rebuilder, own: Tensors, rounded: Collection[str], differs: Exception) -> None:
    """Raises `differs` unless the tensors rebuilt from an undo record equal the checkpoint's `own`, bit for bit.

    The tensors named in `rounded` are compared after rounding to bf16.
    """
    back = {tensor.name: tensor for group in rebuilder.groups.values() for tensor in group}
    if back.keys() != own.keys():
        raise differs
    for name, rebuilt in back.items():
        if rebuilt.shape != own[name].shape or (rebuilt.dtype == own[name].dtype) == (name in rounded):
            raise differs
    kernel = choose_kernel(None)

    def comparing(size: int, true: Filler) -> BlockWork:
        computer, buffer = prediction.computer(kernel), scratch(BLOCK_BYTES)

        def compare(offset: int, block: memoryview) -> None:
            rebuilder.fill(size, offset, block)
            true(computer, offset, expected := buffer[: len(block)])
            if not np.array_equal(np.frombuffer(block, f"u{size}"), np.frombuffer(expected, f"u{size}")):
                raise differs

        return compare

    for size, group in rebuilder.groups.items():
        _over_blocks(rebuilder.sizes[size], partial(comparing, size, prediction.truth(group, own)))


def compare_with_hashes(rebuilder: Rebuilder) -> None:
    """Rebuilds all of a checkpoint's weights, and raises if a block's hash is not the one in the undo record."""
    for size, length in rebuilder.sizes.items():
        _over_blocks(length, partial(partial, rebuilder.fill, size))


def _over_blocks(length: int, new_worker: Callable[[], BlockWork]) -> None:
    process_blocks(length, new_worker, lambda size: None, _THREADS)

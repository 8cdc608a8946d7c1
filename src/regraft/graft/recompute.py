"""Checks that a graft was made from its checkpoint, by computing some values of every tensor again."""

import random
from pathlib import Path

from regraft.checkpoints.weights.index import open_weights
from regraft.checkpoints.weights.numpy_kernel import NumpyKernel
from regraft.checkpoints.weights.recipe import Span
from regraft.checkpoints.weights.samples import windows
from regraft.core.errors import DamagedOutputError, InputError
from regraft.core.storage import read_json
from regraft.graft.manifest import Manifest
from regraft.graft.plan import Plan
from regraft.graft.sources import ResidualSource

_WINDOW = 1024


def residual_source_of(manifest: Manifest) -> ResidualSource:
    """Finds the residual, or the base and the instruct model, that a graft's manifest names, at the commits it used."""
    return ResidualSource.named({role: record.pinned for role, record in manifest.inputs.items()}, manifest.options)


def check_against_source(folder: Path, manifest: Manifest, plan: Plan) -> None:
    """Raises DamagedOutputError unless samples of the graft in `folder` equal what `plan` gives.

    The samples are computed with the numpy kernel, which shares no code with the kernels that write grafts or feed
    them.
    """
    try:
        written = open_weights(folder).tensors
        for name in manifest.files:
            if name.endswith(".json"):
                read_json(folder / name)
    except InputError as error:
        raise DamagedOutputError(str(error)) from None
    kernel, checkpoint = NumpyKernel(), Path(plan.inputs["checkpoint"].location).name
    for tensor in plan.tensors:
        stored = written.get(tensor.name)
        if stored is None or (stored.dtype, stored.shape) != (tensor.dtype, tensor.shape):
            raise DamagedOutputError(f"{folder}: lacks {tensor.name} as {checkpoint} has it.")
        for span in tensor.spans:
            places = _places(span)
            actual, *inputs = (
                bytearray().join(source.read(*place) for place in places) for source in (stored, *span.inputs)
            )
            expected = bytearray(len(actual)) if tensor.dtype.floating else inputs[0]
            if tensor.dtype.floating:
                kernel(span, [memoryview(buffer) for buffer in inputs], tensor.dtype, memoryview(expected))
            if actual != expected:
                raise DamagedOutputError(f"{folder}: {tensor.name} is not what grafting {checkpoint} gives.")


def _places(span: Span) -> list[tuple[int, int]]:
    length = span.stop - span.start
    places = windows(length, _WINDOW)
    if len(places) > 1:
        places.append((random.randrange(length - _WINDOW), _WINDOW))
    return [(span.start + start, count) for start, count in places if count]

"""Shows that a graft really is its checkpoint's: some values of every tensor are made again, and compared."""

import random
from pathlib import Path

from regraft.errors import DamagedOutputError, InputError
from regraft.graft.manifest import Manifest
from regraft.graft.plan import plan_graft
from regraft.graft.sources import Donors, Source
from regraft.storage import read_json
from regraft.weights.compute import Computer, choose_kernel, scratch
from regraft.weights.index import open_weights
from regraft.weights.samples import windows

_WINDOW = 1024


def donors_of(manifest: Manifest) -> Donors:
    names = {role: record.pinned for role, record in manifest.inputs.items()}
    return Donors.locate(
        names.get("residual"), names.get("base"), names.get("instruct"), manifest.options, may_export=True
    )


def check_against_source(folder: Path, manifest: Manifest, checkpoint: Path, donors: Donors) -> None:
    plan = plan_graft(Source.locate(checkpoint), donors, manifest.options)
    try:
        written = open_weights(folder).tensors
        for name in manifest.files:
            if name.endswith(".json"):
                read_json(folder / name)
    except InputError as error:
        raise DamagedOutputError(str(error)) from None
    computer, buffer = Computer(choose_kernel(None)), scratch(8 * 3 * _WINDOW)
    for tensor in plan.tensors:
        stored = written.get(tensor.name)
        if stored is None or (stored.dtype, stored.shape) != (tensor.dtype, tensor.shape):
            raise DamagedOutputError(f"{folder}: lacks {tensor.name} as {checkpoint.name} has it.")
        places = windows(stored.count, _WINDOW)
        if stored.count > _WINDOW:
            places.append((random.randrange(stored.count - _WINDOW), _WINDOW))
        for start, count in places:
            expected = buffer[: count * tensor.dtype.size]
            computer.fill(tensor, start, expected)
            if stored.read(start, count) != bytes(expected):
                raise DamagedOutputError(f"{folder}: {tensor.name} is not what grafting {checkpoint.name} gives.")

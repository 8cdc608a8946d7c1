"""Reads a model's tensors from the formats that many trainers share: weight files, ZeRO's shards and torch's DCP."""

from pathlib import Path

from regraft.checkpoints.weights import dcp, zero
from regraft.checkpoints.weights.index import Weights, find_entry_file, open_weights, state_dict_in
from regraft.core.errors import InputError


def open_common_formats(folder: Path, *, read_once: bool = False) -> Weights:
    """Returns a checkpoint's tensors: from its whole-model weight files if it has any, else from the ranks' shards.

    Raises InputError if a file is missing or cut short.
    """
    has_gathered, shards = find_entry_file(folder) is not None, zero.shard_folder(folder)
    if shards and has_gathered:
        gathered = open_weights(folder, may_be_empty=True, read_once=read_once)
        # If ZeRO-3 did not gather the weights, it saves no tensors or empty ones.
        if gathered.tensors and all(tensor.shape != (0,) for tensor in gathered.tensors.values()):
            return gathered
    if shards:
        return Weights(zero.read_zero(shards), {}, f"ZeRO's fp32 master weights in {shards.name}")
    if not has_gathered and (chunks := dcp.metadata_folder(folder)):
        tensors = state_dict_in(dcp.read_dcp(chunks), chunks)
        if not tensors:
            raise InputError(
                f"{chunks}: holds no model's tensors, at the top level or under a key such as `model`. "
                "Name the folder of the model's checkpoint."
            )
        return Weights(tensors, {}, f"the distributed checkpoint in {chunks.name}")
    return open_weights(folder, read_once=read_once)

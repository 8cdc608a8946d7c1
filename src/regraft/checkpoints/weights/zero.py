"""Reads DeepSpeed ZeRO's fp32 master weights straight from the ranks' shards."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regraft.checkpoints.weights.pickles import Inert, read_torch_file
from regraft.checkpoints.weights.tensors import Shape, SourceFile, Tensor
from regraft.checkpoints.weights.views import joined, part_of
from regraft.core.errors import InputError

LATEST = "latest"
_OPTIMIZER_SHARD = re.compile(r"(\w*zero_pp_rank_)(\d+)(_mp_rank_\d+_optim_states\.pt)")


def shard_folder(folder: Path) -> Path | None:
    """Returns the folder that holds a checkpoint's DeepSpeed ZeRO shards, or None if there is none.

    It is the subfolder that DeepSpeed's file `latest` names, or else `folder` itself.
    """
    if (folder / LATEST).is_file():
        with (folder / LATEST).open(errors="replace") as file:
            tag = file.read(255).strip()
        return folder / tag if re.fullmatch(r"\w[\w.-]*", tag) and (folder / tag).is_dir() else None
    return folder if any(folder.glob("*_optim_states.pt")) or any(folder.glob("*_model_states.pt")) else None


def read_zero(folder: Path) -> dict[str, Tensor]:
    """Returns the model's tensors from the ZeRO shards in `folder`. Raises InputError if a shard is missing or cut."""
    try:
        return _read(folder)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{folder}: its ZeRO shards do not fit together ({type(error).__name__}: {error}). "
            "Are they all from one save? If so, convert them with the zero_to_fp32.py beside them."
        ) from None


def _read(folder: Path) -> dict[str, Tensor]:
    names = sorted(path.name for path in folder.iterdir())
    if any(re.search(r"mp_rank_0*[1-9]|expert_|^layer_", name) for name in names):
        raise InputError(f"{folder}: was saved with tensor, pipeline or expert parallelism. Convert it with DeepSpeed.")
    found = next(filter(None, map(_OPTIMIZER_SHARD.fullmatch, names)), None)
    if found is None:
        raise InputError(
            f"{folder}: has no *_optim_states.pt, which hold ZeRO's master weights. Copy the checkpoint again."
        )
    first = _load(folder / found[0])["optimizer_state_dict"]
    counts, stage = first["partition_count"], first["zero_stage"]
    stage = stage.arguments[0] if isinstance(stage, Inert) else stage
    ranks = range(max(counts) if isinstance(counts, list) else counts)
    optimizers = [_load(folder / f"{found[1]}{rank}{found[3]}")["optimizer_state_dict"] for rank in ranks]
    model_files = (f"zero_pp_rank_{rank}_mp_rank_00" for rank in ranks) if stage == 3 else ["mp_rank_00"]
    models = [_load(folder / f"{name}_model_states.pt") for name in model_files]
    model = models[0]
    if model.get("ds_autoep_layers") or model.get("autoep_layers"):
        raise InputError(
            f"{folder}: was saved with expert parallelism. Convert it with DeepSpeed's ds_to_universal.py."
        )

    tensors = {name: model["module"][name] for name in model["buffer_names"] if name in model["module"]}
    for name, shape in (model.get("frozen_param_shapes") or {}).items():
        tensors[name] = part_of(joined([rank["frozen_param_fragments"][name] for rank in models]), 0, shape)
    tensors.update((_by_parameter if stage == 3 else _by_group)(model["param_shapes"], optimizers))
    shared = dict(model.get("shared_params") or {})
    return tensors | {name: tensors[original] for name, original in shared.items() if original in tensors}


def _load(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path}: this rank's shard is missing. Copy it from the node that wrote it.")
    return read_torch_file(SourceFile(path), stand_ins=True)


def _by_group(groups: list[dict[str, Shape]], optimizers: list[Any]) -> Iterator[tuple[str, Tensor]]:
    """Yields each parameter's name and tensor from the shards of ZeRO stage 1 or 2.

    Those stages flatten each of the optimizer's parameter groups into one vector, and give each rank one range of it.
    """
    paddings = optimizers[0].get("param_alignment_paddings") or [[0] * len(shapes) for shapes in groups]
    for index, shapes in enumerate(groups):
        flat, offset = joined([rank["single_partition_of_fp32_groups"][index] for rank in optimizers]), 0
        for (name, shape), padding in zip(shapes.items(), paddings[index], strict=True):
            yield name, part_of(flat, offset, shape)
            offset += math.prod(shape) + padding
        if flat.count - offset >= 2 * len(optimizers):
            raise ValueError(
                f"a parameter group has {flat.count} values in the shards, but its parameters need {offset}"
            )


def _by_parameter(groups: list[dict[str, Shape]], optimizers: list[Any]) -> Iterator[tuple[str, Tensor]]:
    """Yields each parameter's name and tensor from ZeRO-3's shards, which each hold an equal, padded share of it."""
    flats, offset = [joined(rank["fp32_flat_groups"]) for rank in optimizers], 0
    for name, shape in (item for shapes in groups for item in shapes.items()):
        share = -(-math.prod(shape) // len(flats))
        yield name, part_of(joined([part_of(flat, offset, (share,)) for flat in flats]), 0, shape)
        offset += share
    if any(flat.count != offset for flat in flats):
        raise ValueError(f"a rank has {flats[0].count} values in its shard, but its parameters need {offset}")

"""Predicts the run's memory and disk, and holds them against what the machine has."""

import math
from collections.abc import Iterator
from typing import Any

from regraft.estimates.disk import most_held
from regraft.estimates.memory import predict_memory
from regraft.estimates.workload import ModelSize, Workload
from regraft.findings import Finding, Level
from regraft.formatting import counted, size_text
from regraft.hardware.memory import memory_limit
from regraft.launch.backends import backend_of
from regraft.launch.backends.data_checks import TRAINERS_EPOCHS
from regraft.launch.job import Batch, Job
from regraft.launch.placement import Placement
from regraft.layouts.discovery import find_checkpoints
from regraft.retention.settings import Keep, RetentionSettings
from regraft.storage import free_bytes, tree_bytes

_TRAINERS_SAVE_STEPS = 500


def workload_of(job: Job, placement: Placement, model: ModelSize, batch: Batch) -> Workload:
    mixed = placement.precision != "no"
    in_16_bits = mixed if placement.zero_stage else job.train.weights_dtype == "bf16"
    zero: Any = job.deepspeed.get("zero_optimization") or {}
    length = job.data.max_length if job.data else job.number("max_length") or job.number("max_seq_length", 2048)
    return Workload(
        model=model,
        zero_stage=placement.zero_stage,
        processes=placement.processes,
        world_size=placement.world_size,
        on_gpu=placement.on_gpu,
        weight_bytes=2 if in_16_bits else 4,
        mixed_precision=mixed,
        adafactor="adafactor" in str(job.argument("optim") or job.argument("optimizer")).lower(),
        offload_optimizer=placement.offload_optimizer,
        offload_weights=placement.offload_weights,
        gathers_weights=not zero or bool(zero.get("stage3_gather_16bit_weights_on_model_save")),
        micro_batch=batch.micro,
        sequence_length=int(length),
        checkpointing=batch.checkpointing,
    )


def device_room(placement: Placement) -> int | None:
    """The memory that batch settings must fit in. None if the GPUs are not here, or do not say."""
    if not placement.on_gpu:
        return memory_limit()
    return min((gpu.free or memory_limit() for gpu in placement.gpus if gpu.index >= 0), default=None)


def check_memory(workload: Workload, placement: Placement, predicted: dict[str, int]) -> Iterator[Finding]:
    memory, limit = predict_memory(workload), memory_limit()
    host, host_fixed = memory.host, memory.host_fixed
    if workload.adafactor and workload.zero_stage:
        yield Finding(
            "warning",
            "optimizer",
            "under ZeRO, Adafactor runs unfactored, and is counted so: 4 bytes of state a parameter.",
        )
    if workload.on_gpu:
        predicted["gpu_bytes"] = memory.gpu
        if not placement.gpus:
            yield Finding("ok", "gpu-memory", f"each GPU is predicted to need {size_text(memory.gpu)}.")
    for gpu in placement.gpus:
        if gpu.free is not None:
            yield _judged("gpu-memory", f"GPU {gpu.index}", memory.gpu, memory.gpu_fixed, gpu.free, "is free")
        elif gpu.index >= 0:  # It shares the host's memory.
            host, host_fixed = host + memory.gpu, host_fixed + memory.gpu_fixed
    predicted["host_bytes"] = host
    yield _judged("host-memory", "the host", host, host_fixed, limit, "may be used")


def _judged(check: str, where: str, needed: int, fixed: int, room: int, is_there: str) -> Finding:
    """Only the part that no batch setting changes is an error: running out of memory halves the micro-batch."""
    message = f"{where} is predicted to need {size_text(needed)}, and {size_text(room)} {is_there}."
    if fixed > room:
        fix = "use more or larger machines, ZeRO-3, or offload where the host has room; no batch size is small enough."
        return Finding("error", check, message, fix)
    if needed > room:
        return Finding("warning", check, message, "lower the micro-batch, or pass --auto-tune.")
    return Finding("ok", check, message)


def count_saves(job: Job, workload: Workload, epoch_sequences: int | None) -> int | None:
    """How many checkpoints the whole run writes. None if the settings do not tell."""
    sequences_a_step = job.batch.micro * job.batch.accumulation * workload.world_size
    tokens_a_step = workload.sequence_length * sequences_a_step
    epochs = job.number("num_train_epochs", TRAINERS_EPOCHS)
    steps = max(job.number("max_steps"), 0) or (job.train.tokens or 0) / tokens_a_step
    steps_an_epoch = math.ceil((epoch_sequences or 0) / sequences_a_step)
    strategy = job.argument("save_strategy", "steps")
    if strategy == "epoch":
        return math.ceil(steps / steps_an_epoch if steps_an_epoch else 0) or None if steps else math.ceil(epochs)
    if strategy != "steps":
        return 1
    interval = job.number("save_steps") or _TRAINERS_SAVE_STEPS
    return math.ceil(1 / interval if interval < 1 else (steps or epochs * steps_an_epoch) / interval) or None


def check_disk(
    job: Job,
    one: int,
    graft: int,
    undo: int,
    saves: int | None,
    retention: RetentionSettings | None,
    predicted: dict[str, int],
    *,
    tunes: bool = False,
) -> Iterator[Finding]:
    """`one` is a checkpoint's size, `graft` its graft's and `undo` its undo record's: 0 where there is none."""

    def kept(keep: Keep | None) -> int | None:
        return keep.latest + keep.best + ((saves or 0) // keep.every if keep.every else 0) if keep else None

    prunes = retention is not None and (
        job.model.grafts or (retention.allow_exported if graft else retention.prune_ungrafted)
    )
    checkpoints = kept(retention.checkpoints) if retention and prunes else None
    if backend_of(job).obeys_save_total_limit and (limit := int(job.number("save_total_limit"))):
        checkpoints = min(checkpoints or limit, limit)
    grafts = kept(retention.grafts) if retention and retention.prune_final_grafts else None
    held = most_held(saves, checkpoints, grafts, bool(graft))
    undo = undo if prunes else 0
    tuned, exporting = graft if tunes else 0, predicted.get("export_bytes", 0)
    peak = held.size(one, graft, undo) + tuned + exporting
    predicted |= {"checkpoint_bytes": one, "graft_bytes": graft, "undo_bytes": undo, "peak_disk_bytes": peak}
    there = sum(tree_bytes(checkpoint.path) for checkpoint in find_checkpoints(job.root))
    room, limited_by = free_bytes(job.root) + there, f"{job.root} has room for"
    if retention and retention.disk_budget and retention.disk_budget < room:
        # Over its budget, retention gives up what it would rather keep.
        room, limited_by = retention.disk_budget, "retention.disk_budget is"
        least = most_held(saves, 1 if prunes else None, 1 if retention.prune_final_grafts else None, bool(graft))
        peak = min(peak, max(room, least.size(one, graft, undo) + tuned + exporting))
    parts = f"{counted(held.checkpoints, 'checkpoint')} of {size_text(one)}"
    parts += f" and {counted(held.grafts, 'graft')} of {size_text(graft)}" * bool(graft)
    if undo and held.undo_records:
        parts += f", with {counted(held.undo_records, 'undo record')} of about {size_text(undo)}"
    if tuned:
        parts += ", and the tuned model"
    if exporting:
        parts += f", and {size_text(exporting)} for an export"
    amount = size_text(peak) if saves else f"at least {size_text(peak)}"
    message = f"the run is predicted to hold {amount} ({parts}); {limited_by} {size_text(room)}."
    level: Level = "error" if peak > room else "ok"
    yield Finding(
        level, "disk", message, "use a larger disk, save less often, or keep less with `retention`." * (peak > room)
    )


def check_disk_threshold(peak: int, threshold_gb: float) -> Iterator[Finding]:
    if 0 < threshold_gb * 1e9 < peak:
        message = f"{threshold_gb:g} GB of disk (preflight.min_free_disk_gb) is too little for {size_text(peak)}."
        yield Finding("warning", "disk", message, "raise it, and rent by the prediction.")

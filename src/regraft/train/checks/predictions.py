"""Predicts a run's memory, steps and saves, and checks the memory against what the machine has."""

import math
from collections.abc import Iterator
from typing import Any

from regraft.core.findings import Finding
from regraft.core.formatting import size_text
from regraft.core.hardware.memory import memory_limit
from regraft.train.estimates.memory import predict_memory
from regraft.train.estimates.workload import ModelSize, Workload
from regraft.train.launch.backends.data_checks import TRAINERS_EPOCHS
from regraft.train.launch.installed import pins_exactly
from regraft.train.launch.job import Batch, Job
from regraft.train.launch.placement import Placement, weights_dtype

_TRAINERS_SAVE_STEPS = 500


def workload_of(job: Job, placement: Placement, model: ModelSize, batch: Batch) -> Workload:
    """Returns the model's size and the training settings from which a job's memory, disk and time are predicted."""
    mixed = placement.precision != "no"
    optim, lora = str(job.argument("optim") or job.argument("optimizer")).lower(), job.train.lora
    zero: Any = job.deepspeed.get("zero_optimization") or {}
    length = job.data.max_length if job.data else job.number("max_length") or job.number("max_seq_length", 2048)
    return Workload(
        model=model,
        zero_stage=placement.zero_stage,
        processes=placement.processes,
        world_size=placement.world_size,
        on_gpu=placement.on_gpu,
        weight_bytes=4 if weights_dtype(job, placement) == "fp32" else 2,
        mixed_precision=mixed,
        optimizer="adafactor" if "adafactor" in optim else "8bit" if "8bit" in optim else "adamw",
        offload_optimizer=placement.offload_optimizer,
        offload_weights=placement.offload_weights,
        gathers_weights=not zero or bool(zero.get("stage3_gather_16bit_weights_on_model_save")),
        micro_batch=batch.micro,
        sequence_length=int(length),
        checkpointing=batch.checkpointing,
        accumulates=batch.accumulation > 1,
        rounds_pinned=placement.on_gpu and bool(zero) and not pins_exactly(job.train.venv),
        adapter=lora is not None,
        quantized=lora is not None and lora.quantize,
        chunks_loss=not job.train.script,
        masks_attention=bool(job.data and job.data.isolate_documents and not job.train.script),
    )


def device_room(placement: Placement) -> int | None:
    """Returns the bytes of GPU memory, or on a CPU of host memory, that training can use. None if no GPU is found."""
    if not placement.on_gpu:
        return memory_limit()
    return min((gpu.free or memory_limit() for gpu in placement.gpus if gpu.index >= 0), default=None)


def check_memory(workload: Workload, placement: Placement, predicted: dict[str, int]) -> Iterator[Finding]:
    """Checks that training's predicted GPU and host memory fit this machine, and stores both figures in `predicted`."""
    memory, limit = predict_memory(workload), memory_limit()
    host, host_fixed = memory.host, memory.host_fixed
    if workload.optimizer == "adafactor" and workload.zero_stage:
        yield Finding(
            "warning",
            "optimizer",
            "under ZeRO, Adafactor runs unfactored, so the memory prediction counts 4 bytes of its state for each "
            "parameter.",
        )
    if workload.on_gpu:
        predicted["gpu_bytes"] = memory.gpu
        if not placement.gpus:
            yield Finding("ok", "gpu-memory", f"each GPU is predicted to need {size_text(memory.gpu)}.")
    for gpu in placement.gpus:
        if gpu.free is not None:
            yield _judged("gpu-memory", f"GPU {gpu.index}", memory.gpu, memory.gpu_fixed, gpu.free, "is free")
        elif gpu.index >= 0:  # This GPU shares the host's memory.
            host, host_fixed = host + memory.gpu, host_fixed + memory.gpu_fixed
    predicted["host_bytes"] = host
    yield _judged("host-memory", "the host", host, host_fixed, limit, "may be used")


def _judged(check: str, where: str, needed: int, fixed: int, room: int, is_there: str) -> Finding:
    """Returns a finding that compares predicted memory with the available memory.

    It is an error only if the part that no batch setting changes does not fit. Otherwise a trainer that runs out of
    memory is retried with half the micro-batch.
    """
    message = f"{where} is predicted to need {size_text(needed)}, and {size_text(room)} {is_there}."
    if fixed > room:
        fix = "no batch size is small enough. `regraft plan` says what fits, such as train.lora, ZeRO-3 or offload."
        return Finding("error", check, message, fix)
    if needed > room:
        return Finding("warning", check, message, "lower the micro-batch, or pass --auto-tune.")
    return Finding("ok", check, message)


def count_steps(job: Job, workload: Workload, epoch_sequences: int | None) -> float:
    """Returns the number of steps in the whole run, or 0 if the settings do not tell."""
    tokens_a_step = workload.sequence_length * _sequences_a_step(job, workload)
    steps = max(job.number("max_steps"), 0) or (job.train.tokens or 0) / tokens_a_step
    return steps or job.number("num_train_epochs", TRAINERS_EPOCHS) * _steps_an_epoch(job, workload, epoch_sequences)


def _sequences_a_step(job: Job, workload: Workload) -> int:
    return job.batch.micro * job.batch.accumulation * workload.world_size


def _steps_an_epoch(job: Job, workload: Workload, epoch_sequences: int | None) -> int:
    return math.ceil((epoch_sequences or 0) / _sequences_a_step(job, workload))


def count_saves(job: Job, workload: Workload, epoch_sequences: int | None) -> int | None:
    """Returns how many checkpoints the whole run writes, or None if the settings do not tell."""
    steps, strategy = count_steps(job, workload, epoch_sequences), job.argument("save_strategy", "steps")
    if strategy == "epoch":
        steps_an_epoch = _steps_an_epoch(job, workload, epoch_sequences)
        if not steps:
            return math.ceil(job.number("num_train_epochs", TRAINERS_EPOCHS))
        return math.ceil(steps / steps_an_epoch) if steps_an_epoch else None
    if strategy != "steps":
        return 1
    interval = job.number("save_steps") or _TRAINERS_SAVE_STEPS
    return math.ceil(1 / interval if interval < 1 else steps / interval) or None

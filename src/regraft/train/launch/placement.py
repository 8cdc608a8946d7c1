"""Resolves the `train` settings that are `auto`: which devices, how many processes, which strategy and launcher."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from regraft.core.errors import UsageError
from regraft.core.hardware.cpu import has_fast_bf16
from regraft.core.hardware.gpus import Gpu, visible, without_smallest
from regraft.train.launch.job import Job


@dataclass(frozen=True)
class Placement:
    """The devices, processes, strategy, launcher and precision that a job trains with, with every `auto` resolved."""

    on_gpu: bool
    gpus: list[Gpu]  # The chosen GPUs that this machine has.
    device_ids: list[str]  # For CUDA_VISIBLE_DEVICES: one id for each process.
    processes: int  # On each node.
    world_size: int
    strategy: str
    launcher: str
    precision: str
    offload_optimizer: bool
    offload_weights: bool

    @property
    def zero_stage(self) -> int:
        return int(self.strategy[-1]) if self.strategy.startswith("zero") else 0

    @property
    def offloads(self) -> bool:
        return self.offload_optimizer or self.offload_weights

    def __str__(self) -> str:
        where = f"GPU {','.join(self.device_ids)}" if self.on_gpu else "the CPU"
        processes = "1 process" if self.world_size == 1 else f"{self.world_size} processes"
        precision = "" if self.precision == "no" else f", {self.precision}"
        return f"{self.strategy} in {processes} on {where}{precision}, started by {self.launcher}"


class Fixed(NamedTuple):
    """The strategy, launcher and precision of a back end that allows no others."""

    strategy: str
    launcher: str
    precision: str


def place(job: Job, machine: list[Gpu], visible_devices: str | None, fixed: Fixed | None = None) -> Placement:
    """Chooses the devices, processes, strategy, launcher and precision for a job, given the machine's GPUs.

    Raises UsageError for settings that contradict each other. The GPUs need not be there, so that a dry run works
    anywhere. Preflight reports the GPUs that are missing.
    """
    train = job.train
    gpus = visible(machine, visible_devices)
    if train.gpu_ids is not None:
        gpus = [gpu for number in train.gpu_ids for gpu in visible(machine, str(number))]
    elif train.exclude_smallest:
        gpus = without_smallest(gpus)
    if any(gpu.is_slice for gpu in gpus):  # NCCL cannot join slices, or a slice and a card.
        gpus = [gpu for gpu in gpus if not gpu.is_slice] or gpus[:1]
    on_gpu = train.device == "gpu" or (train.device == "auto" and bool(gpus or train.gpu_ids))
    strategy = fixed.strategy if fixed else _strategy_named(job)
    processes = _processes(job, strategy, len(gpus) if on_gpu else 0)
    world_size = processes * train.nodes
    strategy = strategy or ("single" if world_size == 1 else "ddp")
    if strategy == "single" and world_size > 1:
        raise UsageError(
            f"train.strategy is single, but {world_size} processes are asked for. Use ddp, zero2 or zero3."
        )
    gpus = gpus[:processes] if on_gpu else []
    device_ids = [gpu.uuid if gpu.is_slice else str(gpu.index) for gpu in gpus]
    if on_gpu and len(gpus) < processes:
        device_ids = list(map(str, train.gpu_ids or range(processes)))
    zero = _zero_section(job)
    offloads = [_offloads(zero, part) if zero else train.offload for part in ("optimizer", "param")]
    if train.offload and not strategy.startswith("zero"):
        raise UsageError("train.offload needs train.strategy: zero2 or zero3.")
    launcher = fixed.launcher if fixed else _launcher(job, strategy, world_size)
    # The deepspeed launcher takes every id for a number, and a slice's id is a UUID.
    if launcher == "deepspeed" and any(gpu.is_slice for gpu in gpus):
        launcher = "accelerate"
    precision = fixed.precision if fixed else _precision(job, on_gpu)
    return Placement(
        on_gpu,
        gpus,
        device_ids,
        processes,
        world_size,
        strategy,
        launcher,
        precision,
        offloads[0],
        offloads[1] and strategy == "zero3",
    )


def _processes(job: Job, strategy: str | None, gpu_count: int) -> int:
    train = job.train
    if train.gpu_ids is not None:
        if train.processes not in ("auto", len(train.gpu_ids)):
            raise UsageError(
                f"train.processes is {train.processes}, but gpu_ids names {len(train.gpu_ids)}. Remove one of the two."
            )
        return len(train.gpu_ids)
    if train.processes != "auto":
        return train.processes
    if isinstance(total := job.accelerate.get("num_processes"), int):
        return max(total // train.nodes, 1)
    return 1 if strategy == "single" or train.launcher == "python" else max(gpu_count, 1)


def _zero_section(job: Job) -> dict[str, Any]:
    section = job.deepspeed.get("zero_optimization")
    if isinstance(section, dict):
        return section
    section = job.accelerate.get("deepspeed_config")
    if not isinstance(section, dict) or "zero_stage" not in section:
        return {}
    offloads = {f"offload_{part}": {"device": section.get(f"offload_{part}_device")} for part in ("optimizer", "param")}
    return {"stage": section["zero_stage"], **offloads}


def _offloads(zero: dict[str, Any], part: str) -> bool:
    section = zero.get(f"offload_{part}")
    return isinstance(section, dict) and section.get("device") == "cpu"


def _strategy_named(job: Job) -> str | None:
    """Returns the strategy, such as `ddp` or `zero2`, that `train` or a launcher's config names, or None."""
    train, stage = job.train, _zero_section(job).get("stage")
    if train.deepspeed_config or stage is not None:
        source = train.deepspeed_config or train.accelerate_config
        if str(stage) not in ("1", "2", "3"):
            raise UsageError(f"{source}: zero_optimization.stage is {stage!r}. Set it to 1, 2 or 3.")
        if train.strategy not in ("auto", f"zero{stage}"):
            raise UsageError(f"train.strategy is {train.strategy}, but {source} says ZeRO-{stage}. Make the two agree.")
        return f"zero{stage}"
    if job.accelerate.get("distributed_type") == "DEEPSPEED" and train.strategy == "auto":
        raise UsageError(
            f"{train.accelerate_config}: names no ZeRO stage. Give its JSON as train.deepspeed_config too."
        )
    if train.strategy == "auto":
        return "zero2" if train.launcher == "deepspeed" else None
    return train.strategy


def _launcher(job: Job, strategy: str, world_size: int) -> str:
    train, is_zero = job.train, strategy.startswith("zero")
    if train.accelerate_config and train.launcher not in ("auto", "accelerate"):
        raise UsageError(f"train.accelerate_config needs the accelerate launcher, not {train.launcher}.")
    if train.launcher == "python" and (is_zero or world_size > 1):
        raise UsageError(f"train.launcher python starts one plain process, not {world_size} with {strategy}. Use auto.")
    if train.launcher == "deepspeed" and not is_zero:
        raise UsageError(f"train.launcher deepspeed needs the strategy zero2 or zero3, not {strategy}.")
    if train.launcher != "auto":
        return train.launcher
    if train.accelerate_config or train.nodes > 1 or strategy == "ddp":
        return "accelerate"
    return "deepspeed" if is_zero else "python"


def _precision(job: Job, on_gpu: bool) -> str:
    named = [name for name in ("bf16", "fp16") if job.switch(name) or _enabled(job.deepspeed.get(name))]
    if job.train.mixed_precision not in ("auto", "fastest"):
        if named and named != [job.train.mixed_precision]:
            raise UsageError(
                f"train.mixed_precision is {job.train.mixed_precision}, but {named[0]} is also set. "
                "Remove one of the two."
            )
        return job.train.mixed_precision
    theirs = job.accelerate.get("mixed_precision")
    declined = job.argument("bf16") is not None or theirs is False
    is_fast = on_gpu or (job.train.mixed_precision == "fastest" and has_fast_bf16())
    return named[0] if named else theirs or ("bf16" if is_fast and not declined else "no")


def _enabled(section: Any) -> bool:
    return isinstance(section, dict) and section.get("enabled") is True


def weights_dtype(job: Job, placement: Placement) -> str:
    """Returns the dtype of the weights that compute: bf16, fp16 or fp32.

    ZeRO keeps fp32 master weights of its own, and the base under an adapter is never updated. So neither needs more
    bits than it computes with.
    """
    if placement.zero_stage or job.train.lora:
        return "fp32" if placement.precision == "no" else placement.precision
    return job.train.weights_dtype

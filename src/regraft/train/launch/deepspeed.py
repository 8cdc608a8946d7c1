"""Builds the arguments for the `deepspeed` launcher, and the DeepSpeed config for any launcher."""

import json
import os
from pathlib import Path
from typing import Any

from regraft.core.errors import UsageError
from regraft.train.launch.attempt import Attempt
from regraft.train.launch.installed import has_compiler, pins_exactly


def arguments(attempt: Attempt, files: dict[Path, str]) -> list[str]:
    """Returns the arguments for the `deepspeed` launcher. On several nodes, it also adds a hostfile to `files`."""
    train, placement = attempt.job.train, attempt.placement
    port = f"--master_port={attempt.port}"
    # If the launcher is given a count, it ignores CUDA_VISIBLE_DEVICES and takes the first GPUs.
    takes_the_first = not placement.on_gpu or placement.device_ids == list(map(str, range(placement.processes)))
    if train.nodes == 1:
        count = [f"--num_gpus={placement.processes}"] if takes_the_first else []
        # With no hostfile, the launcher would read /job/hostfile, and use ssh.
        return [*count, f"--hostfile={os.devnull}", port]
    if not takes_the_first:
        raise UsageError(
            "on several nodes, the deepspeed launcher can only use the first GPUs. Set train.launcher: accelerate."
        )
    hostfile = attempt.folder / "hostfile"
    files[hostfile] = "".join(f"node-{rank} slots={placement.processes}\n" for rank in range(train.nodes))
    return [
        f"--hostfile={hostfile}",
        "--no_ssh",
        f"--node_rank={train.node_rank}",
        f"--master_addr={train.master_addr}",
        port,
    ]


def config_text(attempt: Attempt) -> str:
    """Returns the DeepSpeed config as strict JSON: the user's own, or else a generated one."""
    return json.dumps(attempt.job.deepspeed or _generated(attempt), indent=2) + "\n"


def _generated(attempt: Attempt) -> dict[str, Any]:
    job, placement = attempt.job, attempt.placement
    zero: dict[str, Any] = {
        "stage": placement.zero_stage,
        "overlap_comm": placement.on_gpu,
        "reduce_bucket_size": "auto",
    }
    if placement.zero_stage == 3:
        zero |= dict.fromkeys(("stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"), "auto")
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    for part, offloaded in (("optimizer", placement.offload_optimizer), ("param", placement.offload_weights)):
        if offloaded:
            zero[f"offload_{part}"] = {"device": "cpu", "pin_memory": placement.on_gpu and pins_exactly(job.train.venv)}
    batch_keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return {
        **dict.fromkeys((*batch_keys, "gradient_clipping"), "auto"),
        **{name: {"enabled": placement.precision == name} for name in ("bf16", "fp16")},
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        # True swaps the optimizer for DeepSpeed's own AdamW, which needs a compiler, and crashes with Adafactor.
        "zero_force_ds_cpu_optimizer": placement.on_gpu
        and "adamw" in str(job.argument("optim", "adamw"))
        and has_compiler(),
    }

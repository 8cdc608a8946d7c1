"""Builds the arguments and the config file for `accelerate launch`."""

from pathlib import Path
from typing import Any

import yaml

from regraft.core.config_files import SpelledFloat
from regraft.train.launch.attempt import Attempt

# PyYAML refuses a subclass of float that it does not know.
yaml.SafeDumper.add_representer(SpelledFloat, lambda dumper, number: dumper.represent_float(float(number)))


def arguments(attempt: Attempt, files: dict[Path, str]) -> list[str]:
    """Returns the arguments for `accelerate launch`, and adds the config file that they name to `files`.

    That config starts from the user's own, if there is one. regraft always sets how many processes run, and where.
    """
    train, placement = attempt.job.train, attempt.placement
    # MULTI_GPU is used on a CPU too, because MULTI_CPU needs MPI, and silently starts one process without it.
    kind = "DEEPSPEED" if placement.zero_stage else "MULTI_GPU" if placement.world_size > 1 else "NO"
    config: dict[str, Any] = {"compute_environment": "LOCAL_MACHINE", "use_cpu": False, **attempt.job.accelerate}
    if config.get("distributed_type") != "FSDP":
        config["distributed_type"] = kind
    config |= {
        "mixed_precision": placement.precision,
        "num_processes": placement.world_size,
        "num_machines": train.nodes,
        "machine_rank": train.node_rank,
        "main_process_ip": train.master_addr,
        "main_process_port": attempt.port,
        "rdzv_backend": "static",
        "same_network": True,
        "gpu_ids": "all",
    }
    if placement.zero_stage:
        del config["mixed_precision"]  # accelerate refuses this key beside a DeepSpeed file.
        config["deepspeed_config"] = {
            "deepspeed_config_file": str(attempt.deepspeed_file),
            "deepspeed_multinode_launcher": "standard",
            "zero3_init_flag": placement.zero_stage == 3,
        }
    path = attempt.folder / "accelerate.yaml"
    files[path] = yaml.safe_dump(config, sort_keys=False)
    return ["launch", "--config_file", str(path)]

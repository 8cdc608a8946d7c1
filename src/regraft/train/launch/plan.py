"""Builds the command and the files that start the trainer. `--dry-run` prints the same plan that a run executes."""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from regraft.core.masking import masked_words
from regraft.core.storage import replace_file
from regraft.train.launch import accelerate, deepspeed
from regraft.train.launch.attempt import Attempt
from regraft.train.launch.installed import pins_exactly, tool

_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
_TRAINING_ENV = {
    _ALLOCATOR: "expandable_segments:True",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
}
_PINNING = "pinned_max_round_threshold_mb"
_LOOPBACK = ("127.0.0.1", "localhost")


@dataclass(frozen=True)
class LaunchPlan:
    """A command to run, with its environment and the files to write first."""

    argv: list[str]
    env: dict[str, str]
    files: dict[Path, str]
    cwd: Path
    log: Path | None = None  # Left out: a new file under ROOT/logs.
    links: dict[Path, Path] = field(default_factory=dict)
    # Each line is appended to its file, unless the file already has it.
    lines: dict[Path, str] = field(default_factory=dict)

    def write_files(self) -> None:
        for path, text in self.files.items():
            replace_file(path, text.encode(errors="surrogateescape"))
        for path, target in self.links.items():
            if not path.is_symlink():
                path.symlink_to(os.path.relpath(target, path.parent))
        for path, line in self.lines.items():
            lines = path.read_text().splitlines() if path.exists() else []
            if line not in lines:
                lines.append(line)
            replace_file(path, "".join(f"{kept}\n" for kept in lines).encode())

    def __str__(self) -> str:
        lines = [f"in {self.cwd}:", *(f"  {name}={shlex.quote(value)}" for name, value in self.env.items())]
        lines.append(f"  {shlex.join(masked_words(self.argv))}")
        # A plan with its own log writes only records, which are not worth printing.
        generated = {} if self.log else self.files
        return "\n".join([*lines, *(f"{path}:\n{text.rstrip()}" for path, text in generated.items())])


def plan_launch(
    attempt: Attempt, inherited: dict[str, str], program: list[str], files: dict[Path, str], cwd: Path
) -> LaunchPlan:
    """Returns the command and files that start the trainer `program` with Python, accelerate or deepspeed."""
    train, placement = attempt.job.train, attempt.placement
    if placement.zero_stage:
        files = {attempt.deepspeed_file: deepspeed.config_text(attempt), **files}
    launchers = {"accelerate": accelerate.arguments, "deepspeed": deepspeed.arguments}
    launcher = launchers[placement.launcher](attempt, files) if placement.launcher in launchers else []
    if program[0] == "-m" and launcher:
        program = ["--module", *program[1:]]
    env = environment(attempt, inherited, _TRAINING_ENV)
    if placement.on_gpu and placement.offloads and pins_exactly(train.venv) and _PINNING not in env[_ALLOCATOR]:
        env[_ALLOCATOR] = ",".join(filter(None, (env[_ALLOCATOR], f"{_PINNING}:128")))
    return LaunchPlan([tool(train.venv, placement.launcher), *launcher, *program], env, files, cwd)


def environment(attempt: Attempt, inherited: dict[str, str], tuning: dict[str, str]) -> dict[str, str]:
    """Returns the environment variables to set for the trainer.

    `inherited` is regraft's own environment. `tuning` has defaults, each of which applies only if the user has not set
    that variable in `inherited`.
    """
    train, placement = attempt.job.train, attempt.placement
    has_launcher = placement.launcher != "python"
    env = {"CUDA_VISIBLE_DEVICES": ",".join(placement.device_ids)}
    if placement.on_gpu:
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # CUDA would number the fastest GPU first, unlike NVML.
    else:
        env["DS_ACCELERATOR"] = "cpu"  # If DeepSpeed is installed, it would otherwise warn that it found no GPU.
    if has_launcher and not placement.on_gpu:
        # With ACCELERATE_USE_CPU, Trainer silently runs DDP in place of ZeRO.
        env |= {} if placement.zero_stage else {"ACCELERATE_USE_CPU": "1"}
        tuning = tuning | ({"GLOO_SOCKET_IFNAME": "lo"} if train.master_addr in _LOOPBACK else {})
    # accelerate and torchrun would give each process only one thread.
    if has_launcher and (placement.offloads or not placement.on_gpu):
        tuning = tuning | {"OMP_NUM_THREADS": str(max(attempt.cores // placement.processes, 1))}
    if attempt.run_id and ("wandb" in attempt.job.trackers or inherited.get("WANDB_API_KEY")):
        tuning = tuning | {"WANDB_RUN_ID": attempt.run_id, "WANDB_RESUME": "allow"}
    if train.script_config:
        env["DAIMON_CONFIG"] = train.script_config
    bin_folder = str(Path(tool(train.venv, "python")).parent)
    if bin_folder not in inherited.get("PATH", "").split(":")[:1] and (has_launcher or train.venv):
        env["PATH"] = f"{bin_folder}:{inherited.get('PATH', '')}"  # DeepSpeed's builds look for ninja there.
    return {name: inherited.get(name, value) for name, value in tuning.items()} | env

"""What is started for one attempt. `--dry-run` prints the same plan that a run executes."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from regraft.launch import accelerate, deepspeed, program
from regraft.launch.attempt import Attempt

_TRAINING_ENV = {
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
}
_LOOPBACK = ("127.0.0.1", "localhost")


@dataclass(frozen=True)
class LaunchPlan:
    argv: list[str]
    env: dict[str, str]
    files: dict[Path, str]
    cwd: Path

    def __str__(self) -> str:
        lines = [f"in {self.cwd}:", *(f"  {name}={shlex.quote(value)}" for name, value in self.env.items())]
        lines.append(f"  {shlex.join(self.argv)}")
        return "\n".join([*lines, *(f"{path}:\n{text.rstrip()}" for path, text in self.files.items())])


def tool(venv: str | None, name: str) -> str:
    """A program of the environment that training runs in."""
    if venv:
        return str(Path(venv, "bin", name))
    return sys.executable if name == "python" else str(Path(sys.executable).with_name(name))


def plan_launch(attempt: Attempt, inherited: dict[str, str]) -> LaunchPlan:
    """`inherited` is our own environment: a tuning variable that the user has set is left as it is."""
    train, placement = attempt.job.train, attempt.placement
    files: dict[Path, str] = {}
    if placement.zero_stage:
        files[attempt.deepspeed_file] = deepspeed.config_text(attempt)
    target = program.arguments(attempt, files)
    launchers = {"accelerate": accelerate.arguments, "deepspeed": deepspeed.arguments}
    launcher = launchers[placement.launcher](attempt, files) if placement.launcher in launchers else []
    if target[0] == "-m" and launcher:
        target[0] = "--module"
    tuning = dict(_TRAINING_ENV)
    env = {"CUDA_VISIBLE_DEVICES": ",".join(placement.device_ids)}
    if placement.on_gpu:
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # CUDA would number the fastest GPU first, unlike NVML.
    elif launcher:
        # With ACCELERATE_USE_CPU, Trainer silently runs DDP in place of ZeRO.
        env |= {"DS_ACCELERATOR": "cpu"} if placement.zero_stage else {"ACCELERATE_USE_CPU": "1"}
        tuning |= {"OMP_NUM_THREADS": str(max(attempt.cores // placement.processes, 1))}
        tuning |= {"GLOO_SOCKET_IFNAME": "lo"} if train.master_addr in _LOOPBACK else {}
    if train.script:
        env |= {"REGRAFT_OUTPUT_DIR": str(attempt.job.root), "REGRAFT_RESUME": attempt.resume or ""}
    if train.script_config:
        env["DAIMON_CONFIG"] = train.script_config
    bin_folder = str(Path(tool(train.venv, "python")).parent)
    if bin_folder not in inherited.get("PATH", "").split(":")[:1] and (launcher or train.venv):
        env["PATH"] = f"{bin_folder}:{inherited.get('PATH', '')}"  # DeepSpeed's builds look for ninja there.
    env = {name: inherited.get(name, value) for name, value in tuning.items()} | env
    cwd = train.working_dir or Path(train.script).parent if train.script else attempt.job.root
    return LaunchPlan([tool(train.venv, placement.launcher), *launcher, *target], env, files, Path(cwd))

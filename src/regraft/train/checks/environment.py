"""Checks the Python environment that training runs in, by running its own interpreter."""

import netrc
import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from regraft.core.findings import Finding
from regraft.core.hardware.gpus import driver_versions
from regraft.train.launch.backends.base import Backend
from regraft.train.launch.installed import has_compiler, pins_exactly, tool, versions
from regraft.train.launch.job import Job
from regraft.train.launch.placement import Placement

_FIND_MISSING = "import sys, importlib.util as u; print(*(m for m in sys.argv[1:] if not u.find_spec(m)))"
# This computes on each GPU. `is_available` would give no cause, and a missing kernel shows only when a tensor is
# computed with.
_COMPUTE = """
import torch
print(torch.version.cuda, flush=True)
for index in range(max(torch.cuda.device_count(), 1)):
    torch.ones(1, device=f"cuda:{index}").add(1).item()
"""
_COMPUTE_SECONDS = 600


def check_environment(backend: Backend, placement: Placement) -> Iterator[Finding]:
    """Checks that the trainer's packages and files exist, and that CUDA, offload and wandb work if they are used."""
    job = backend.job
    python, modules = tool(job.train.venv, "python"), backend.modules(placement) | {"accelerate"} & {placement.launcher}
    modules |= {"deepspeed"} if placement.zero_stage else set()
    try:
        asked = subprocess.run(
            [python, "-P", "-c", _FIND_MISSING, *modules], capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        fix = "check train.venv, which must have Python 3.11 or later."
        yield Finding("error", "environment", f"{python} does not run.", fix)
        return
    for module in sorted(asked.stdout.split()):
        yield Finding("error", "environment", f"{module} is not installed for {python}.", f"install {module} there.")
    for key in ("script", "script_config", "working_dir"):
        if (path := getattr(job.train, key)) and not Path(path).exists():
            yield Finding("error", "files", f"{path} does not exist.", f"correct train.{key}.")
    if placement.gpus and "torch" in versions(job.train.venv):
        yield _check_cuda(job, placement)
    if placement.on_gpu and placement.offload_optimizer:
        yield from _check_offload(job)
    if "wandb" in job.trackers and not _may_use_wandb():
        fix = "set WANDB_API_KEY, run `wandb login`, or set WANDB_MODE=offline."
        yield Finding("error", "environment", "report_to names wandb, which has no key here.", fix)


def _check_cuda(job: Job, placement: Placement) -> Finding:
    python, torch = tool(job.train.venv, "python"), f"torch {versions(job.train.venv)['torch']}"
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(placement.device_ids), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    try:
        argv = [python, "-P", "-c", _COMPUTE]
        tried = subprocess.run(
            argv, capture_output=True, text=True, errors="replace", env=env, timeout=_COMPUTE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Finding(
            "error", "cuda", f"{torch} hangs when it uses the GPUs.", "check nvidia-smi, or change machines."
        )
    built_for = [*tried.stdout.split(), "?"][0]
    if built_for == "None":
        return Finding("error", "cuda", f"{torch} was built for CPUs only.", f"install a CUDA build for {python}.")
    driver, runs = driver_versions() or ("?", "?")
    both = f"{torch} is built for CUDA {built_for}, and driver {driver} runs CUDA up to {runs}"
    if not tried.returncode:
        return Finding("ok", "cuda", f"{both}; each GPU computes.")
    lines = tried.stderr.splitlines() or ["no output"]
    cause = ([line for line in lines if "Error" in line.partition(":")[0]] or lines)[-1][:300]
    fix = f"install a torch for {python} that suits this GPU and CUDA {runs} or older, or rent a newer driver."
    return Finding("error", "cuda", f"{both}, but it cannot use the GPUs ({cause}).", fix)


def _check_offload(job: Job) -> Iterator[Finding]:
    if not pins_exactly(job.train.venv):
        effect = "takes up to twice the host memory" if job.deepspeed else "pins no memory, and is slower"
        yield Finding("warning", "offload", f"with this torch, offload {effect}.", "install torch 2.13 or later.")
    if not has_compiler():
        is_forced = job.deepspeed and job.deepspeed.get("zero_force_ds_cpu_optimizer", True)
        message = "DeepSpeed compiles its optimizer for the host, and there is no C++ compiler."
        if is_forced or "optimizer" in job.deepspeed:
            yield Finding("error", "offload", message, "install g++.")
        elif not job.deepspeed:
            yield Finding("ok", "offload", f"{message} torch's own optimizer is used instead.")


def _may_use_wandb() -> bool:
    env = os.environ
    is_offline = env.get("WANDB_MODE", "").lower() in ("offline", "dryrun", "disabled")
    if is_offline or env.get("WANDB_API_KEY") or env.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlsplit(env.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    with suppress(OSError, netrc.NetrcParseError):
        return host in netrc.netrc(os.path.expanduser(env.get("NETRC", "~/.netrc"))).hosts
    return False

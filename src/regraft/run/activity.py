"""Finds out whether anything is still at work on this machine.

A trainer that regraft did not start holds no lock, so it shows only in the list of processes and on the GPUs.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from regraft.core.config_files import read_document
from regraft.core.errors import RegraftError
from regraft.core.hardware.gpus import list_gpus
from regraft.run.locks import held_locks

_COMPUTE_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd")  # In a container, NVML often lists no process.


def why_in_use(root: Path, own_locks: Collection[str], may_be_training: bool) -> str | None:
    """Returns what is still at work on the machine, or None.

    `may_be_training` means that regraft did not start ROOT's trainer, and that the newest checkpoint is not its last.
    """
    if locks := [name for name in held_locks(root) if name not in own_locks]:
        return f"another regraft process is at work in {root} ({locks[0]})"
    if busy := [gpu for gpu in list_gpus() if gpu.is_busy]:
        return f"GPU {busy[0].index} has a process on it, or memory in use"
    ours = _our_processes()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process not in ours and (sign := _sign_of_work(process, root.resolve(), may_be_training)):
                return f"process {process.pid} ({process.name()}) {sign}"
    return None


def trainer_at_work(root: Path) -> str | None:
    """Describes a process, other than regraft's own, that writes to ROOT or was started on it.

    None if there is none.
    """
    ours = _our_processes()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process not in ours and (sign := _sign_in_root(process, root.resolve())) and not _is_regraft(process):
                return f"process {process.pid} {sign}"
    return None


def _is_regraft(process: psutil.Process) -> bool:
    """True if the process is regraft's, so that two `regraft merge --watch` do not take each other for a trainer."""
    words = process.cmdline()[:5]
    return process.name() == "tee" or any(
        Path(word).name in ("regraft", "guard.py", "regraft.core.process.pool") for word in words
    )


def our_open_files() -> set[Path]:
    """Returns the files that this command's output goes to.

    They keep growing, so no copy of them can be complete yet.
    """
    paths: set[Path] = set()
    for process in _our_processes():
        with suppress(psutil.Error):
            paths |= {Path(file.path) for file in process.open_files() if file.fd in (1, 2) or process.name() == "tee"}
    return paths


def _our_processes() -> set[psutil.Process]:
    """Returns this process, its parents, its children, and a `tee` that it prints to."""
    me = psutil.Process()
    ours = {me, *me.parents(), *me.children(recursive=True)}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.name() == "tee" and os.getpgid(process.pid) == os.getpgrp():
                ours.add(process)
    return ours


def _sign_of_work(process: psutil.Process, root: Path, may_be_training: bool) -> str | None:
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(OSError):
            if os.readlink(descriptor) in _COMPUTE_DEVICES:
                return "uses a GPU"
    if sign := _sign_in_root(process, root):
        return sign
    if may_be_training and b"libtorch" in Path(f"/proc/{process.pid}/maps").read_bytes():
        return "runs torch, and may be the trainer"
    return None


def _sign_in_root(process: psutil.Process, root: Path) -> str | None:
    for file in process.open_files():
        if file.mode != "r" and Path(file.path).is_relative_to(root):
            return f"is writing {file.path}"
    words = process.cmdline()
    is_viewer = any(Path(word).name.startswith("tensorboard") for word in words[:3])
    if words and Path(words[0]).name.startswith(("python", "torchrun", "deepspeed", "accelerate")) and not is_viewer:
        folder = Path(process.cwd())
        named = [folder / word.rpartition("=")[2] for word in words[1:]]
        named += [folder / output for path in named if (output := _output_dir_in(path))]
        if any(os.path.realpath(path) == str(root) for path in named):
            return f"was started on {root}"
    return None


def _output_dir_in(config: Path) -> str | None:
    with suppress(RegraftError, OSError):
        if config.suffix in (".yaml", ".yml", ".json") and config.is_file():
            output = read_document(config).get("output_dir")
            return output if isinstance(output, str) else None
    return None

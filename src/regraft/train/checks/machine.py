"""Checks this machine's GPUs, memory, disk, port and file system."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from regraft.core.errors import BusyError
from regraft.core.findings import Finding
from regraft.core.formatting import counted, size_text
from regraft.core.hardware.memory import memory_limit
from regraft.core.process.ports import is_free
from regraft.core.storage import free_bytes, hides_its_quota, locked, staged, write_synced
from regraft.train.checks.settings import PreflightSettings
from regraft.train.launch.attempt import DEFAULT_PORT
from regraft.train.launch.job import Job
from regraft.train.launch.placement import Placement

_MANY_GPUS = 9
_MIB = 1 << 20


def check_gpus(job: Job, placement: Placement, settings: PreflightSettings) -> Iterator[Finding]:
    found, wanted = len(placement.gpus), max(settings.min_gpus, placement.processes * placement.on_gpu)
    if found < wanted:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        where = f" among gpu_ids {job.train.gpu_ids}" if job.train.gpu_ids else ""
        where = where or ("" if hidden is None else f" with CUDA_VISIBLE_DEVICES={hidden!r}")
        message = f"the run needs {counted(wanted, 'GPU')}, and has {found}{where}."
        yield Finding(
            "error",
            "gpus",
            message,
            "check that nvidia-smi lists the GPUs, or ask for fewer with train.processes, train.gpu_ids or "
            "preflight.min_gpus. To train without a GPU, set train.device: cpu.",
        )
    yield Finding("ok", "launch", f"{placement}.")
    if found > _MANY_GPUS:
        message = f"{found} GPUs on one node: peer-to-peer transfers often fail above {_MANY_GPUS}."
        yield Finding("warning", "gpus", message, "if NCCL hangs, set NCCL_P2P_DISABLE=1 or use fewer GPUs.")
    for gpu in placement.gpus:
        total = gpu.total if gpu.total is not None or gpu.index < 0 else memory_limit()
        if total is not None and total < settings.min_vram_mib * _MIB:
            message = f"GPU {gpu.index} has {total // _MIB:,} MiB, and {settings.min_vram_mib:,.0f} are asked for."
            yield Finding("error", "gpus", message, "use a larger GPU, or lower preflight.min_vram_mib.")


def check_thresholds(job: Job, settings: PreflightSettings) -> Iterator[Finding]:
    if settings.min_free_disk_gb and hides_its_quota(job.root):
        yield Finding("warning", "free-disk", f"preflight.min_free_disk_gb cannot be checked at {job.root}.")
    for check, what, has, key in (
        ("ram", "of memory, within any container limit", memory_limit(), "min_ram_gb"),
        ("free-disk", f"free at {job.root}", free_bytes(job.root), "min_free_disk_gb"),
    ):
        if has < (wanted := getattr(settings, key) * 1e9):
            message = f"there is {size_text(has)} {what}, and {size_text(wanted)} is asked for."
            yield Finding("error", check, message, f"use a larger machine, or lower preflight.{key}.")


def check_port(job: Job) -> Iterator[Finding]:
    port = job.train.master_port or (DEFAULT_PORT if job.train.nodes > 1 else None)
    if port and job.train.node_rank == 0 and not is_free(port, ""):
        yield Finding(
            "error", "port", f"port {port} is in use.", "end the program that uses it, or set train.master_port."
        )


def check_file_system(root: Path) -> Iterator[Finding]:
    """Yields an error unless writing, syncing, renaming and locking all work on the file system of the run's folder.

    They are tried in a temporary folder. regraft needs them all to survive a crash without losing files.
    """
    existing = next(folder for folder in (root, *root.parents) if folder.exists())
    fix = "choose an output_dir on a local disk or on NFS, not on an object store."
    action = "write"
    try:
        with tempfile.TemporaryDirectory(prefix=".regraft-probe-", dir=existing) as name:
            probe, action = Path(name), "fsync and rename"
            for _ in range(2):  # The second rename replaces the first folder.
                with staged(probe / "folder") as folder:
                    write_synced(folder / "file", b"probe")
            action = "lock"
            with locked(probe / "lock", probe), suppress(BusyError), locked(probe / "lock", probe):
                yield Finding(
                    "error", "file-system", f"{existing}: a lock there does not exclude a second holder.", fix
                )
    except OSError as error:
        yield Finding("error", "file-system", f"{existing}: cannot {action} there: {error.strerror}.", fix)

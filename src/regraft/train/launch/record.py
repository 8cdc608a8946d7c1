"""Describes one start of the trainer, for the history that a run keeps in ROOT/regraft-attempts.json."""

import time
from collections import Counter
from importlib.metadata import version

from regraft.core.formatting import counted, size_text
from regraft.core.hardware.gpus import driver_versions
from regraft.core.hardware.memory import memory_limit
from regraft.run.attempts import AttemptRecord
from regraft.train.launch.attempt import Attempt
from regraft.train.launch.backends import run_fingerprint
from regraft.train.launch.fingerprint import texts_fingerprint
from regraft.train.launch.installed import versions

_FINGERPRINTED = ("model.base", "data.train", "train.script_config", "synthesize")


def record_of(attempt: Attempt, name: str, from_step: int) -> AttemptRecord:
    """Returns the entry in regraft-attempts.json for one start of the trainer: versions, hardware and settings."""
    job, placement = attempt.job, attempt.placement
    parts = [f"{count} × {card}" for card, count in Counter(gpu.name for gpu in placement.gpus).items()]
    if parts and (driver := driver_versions()):
        parts.append(f"driver {driver[0]}")
    parts += [counted(attempt.cores, "core"), f"{size_text(memory_limit())} of memory"]
    fingerprints = {key: str(value) for key, value in run_fingerprint(job).items() if key in _FINGERPRINTED}
    fingerprints |= texts_fingerprint(job)
    # The hub's cache names the folder after its commit.
    if "/snapshots/" in attempt.base and attempt.base != job.model.base:
        fingerprints["model.base"] = f"{job.base.partition('@')[0]}@{attempt.base.rpartition('/')[2]}"
    hardware = ", ".join(parts)
    if job.train.nodes > 1:
        hardware += f", on each of {job.train.nodes} nodes"
    sections = {"data": job.data, "train": job.train, "synthesize": job.synthesize}
    return AttemptRecord(
        id=name,
        started=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        from_step=from_step,
        versions={"regraft": version("regraft")} | versions(job.train.venv),
        hardware=hardware,
        launch=f"{placement}; {attempt.batch}",
        fingerprints=fingerprints,
        settings={
            key: section.model_dump(mode="json", exclude_defaults=True) for key, section in sections.items() if section
        },
    )

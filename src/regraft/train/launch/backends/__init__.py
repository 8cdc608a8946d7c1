"""The list of trainer back ends."""

from regraft.train.launch.backends.base import Backend
from regraft.train.launch.backends.builtin import BuiltInBackend
from regraft.train.launch.backends.megatron import MegatronBackend
from regraft.train.launch.backends.script import ScriptBackend
from regraft.train.launch.fingerprint import job_fingerprint
from regraft.train.launch.job import Job
from regraft.train.launch.settings import TrainSettings

# The first back end that claims the settings is the one that trains.
BACKENDS: list[type[Backend]] = [
    MegatronBackend,
    ScriptBackend,
    BuiltInBackend,
]


def backend_for(train: TrainSettings) -> type[Backend]:
    if claimant := next((backend for backend in BACKENDS if backend.claims(train)), None):
        return claimant
    known = dict.fromkeys(name for backend in reversed(BACKENDS) for name in backend.launchers)
    raise ValueError(f"train.launcher: should be one of {', '.join(known)}, not {train.launcher!r}")


def backend_of(job: Job) -> Backend:
    return backend_for(job.train)(job)


def run_fingerprint(job: Job) -> dict[str, str]:
    """Returns the settings and input hashes that identify what a job trains, and that are the same on any machine."""
    return job_fingerprint(job, reads_data=backend_of(job).reads_data)

"""What tells one run's training from another's on any machine: no path, no time, and nothing about the hardware."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import xxhash

from regraft.data.files import files_of
from regraft.data.first_release import reading
from regraft.data.settings import DataSource
from regraft.errors import InputError
from regraft.keys import Key, canonical_json, key_of, literal_key
from regraft.launch.backends import backend_of
from regraft.launch.job import Job
from regraft.layouts.model_files import is_model_file

# These change with the machine, or when a run is extended, and it is the same run still.
_INCIDENTAL = re.compile(
    r"max_steps|num_train_epochs|(save|logging|eval|dataloader|per_device|ddp|torch_compile)\w*|report_to|run_name"
    r"|gradient_(accumulation_steps|checkpointing\w*)|activation_checkpointing|disable_tqdm|output_dir"
    r"|log_interval|wandb_project|task_uuid|data_cache_path|batch_size|activation_checkpoint"
)
_SAMPLE_BYTES = 1 << 16
_FILES_SAMPLED = 100


def run_fingerprint(job: Job) -> dict[str, str]:
    train, base = job.train, job.model.base or ""
    is_local = base.startswith("/") and Path(base).is_dir()
    fingerprint = {
        "model.base": _content(sorted(each for each in Path(base).iterdir() if is_model_file(each.name)))
        if is_local
        else base
    }
    if job.data and backend_of(job).reads_data:
        keys = [_sources_key(job.data.train, files_of)]
        with suppress(InputError):  # The first release read fewer kinds of file, and every split.
            keys.append(_sources_key(job.data.train, reading.files_of))
        spellings = (each for key in keys for each in key.spellings)
        fingerprint |= {"data.train": Key(*spellings), "data.max_length": str(job.data.max_length)}
    if train.script:
        fingerprint |= {"train.script": Path(train.script).name, "train.script_args": literal_key(train.script_args)}
    if train.script_config:  # By its key, since the user's own file may hold a secret.
        fingerprint["train.script_config"] = _key(_essentials(job.script_settings))
    replay = job.data and job.data.replay
    fingerprint |= {"data.replay": f"{replay.share:g}"} if replay else {}
    fingerprint |= {name: key_of(_without_folders(value)) for name, value in job.later_settings.items()}
    if train.from_scratch:
        fingerprint["train.from_scratch"] = "true"
    for section, settings in (("args", train.args), ("megatron", train.megatron.model_dump(exclude_defaults=True))):
        fingerprint |= {f"train.{section}.{key}": _shown(value) for key, value in _essentials(settings)}
    return fingerprint


def _without_folders(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_folders(each) for key, each in value.items()}
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def _sources_key(sources: Iterable[DataSource], list_files: Callable[[DataSource], list[Path]]) -> Key:
    return _key([(_content(list_files(each)) or each.path, each.weight, each.name, each.split) for each in sources])


def _key(facts: object) -> Key:
    return Key(key_of(facts), literal_key(facts))


def _shown(value: object) -> Key:
    return Key(value if isinstance(value, str) else canonical_json(value), str(value))


def _essentials(settings: dict[str, object]) -> list[tuple[str, object]]:
    kept = sorted((str(key), value) for key, value in settings.items() if not _INCIDENTAL.fullmatch(str(key)))
    return [(key, _essentials(value) if isinstance(value, dict) else value) for key, value in kept]


def _content(files: Iterable[Path]) -> str:
    """From their sizes, and the two ends of some."""
    samples = []
    for index, path in enumerate(files):
        size, ends = path.stat().st_size, b""
        if index < _FILES_SAMPLED:
            with path.open("rb") as file:
                ends = file.read(_SAMPLE_BYTES) + os.pread(file.fileno(), _SAMPLE_BYTES, max(size - _SAMPLE_BYTES, 0))
        samples.append((size, xxhash.xxh3_64_hexdigest(ends)))
    return f"files {literal_key(samples)}" if samples else ""

"""Computes a run's fingerprint: the settings and input hashes that tell whether two runs train the same thing.

A fingerprint holds no path, no time and nothing about the hardware, so it is the same on any machine.
"""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import xxhash

from regraft.checkpoints.layouts.model_files import is_model_file
from regraft.checkpoints.weights.blocks import record_of_file
from regraft.core.keys import Key, canonical_json, fits, key_of, literal_key
from regraft.core.settings import COMPRESSIONS
from regraft.core.storage import replace_file
from regraft.data.files import files_of, paths_matching
from regraft.data.settings import TOKEN_CACHE, DataSettings, DataSource
from regraft.data.streams import kind_of
from regraft.run.attempts import read_attempts
from regraft.train.launch.job import Job

# These settings change with the machine, or when a run is extended, and the run is still the same.
_INCIDENTAL = re.compile(
    r"max_steps|num_train_epochs|(save|logging|eval|dataloader|per_device|ddp|torch_compile)\w*|report_to|run_name"
    r"|gradient_(accumulation_steps|checkpointing\w*)|activation_checkpointing|disable_tqdm|output_dir"
    r"|log_interval|wandb_project|task_uuid|data_cache_path|batch_size|activation_checkpoint"
)
_SAMPLE_BYTES = 1 << 16
_FILES_SAMPLED = 100
_SUFFIXES_IN_0_1 = (".jsonl", ".ndjson", ".json", ".parquet", ".txt", ".text", ".md", *COMPRESSIONS)
_NEW_IN_0_2 = (".pptx", ".xlsx", ".odt", ".odp", ".ods", ".epub", ".mdx", ".ipynb", ".man")

Content = Callable[[list[Path]], str]


def job_fingerprint(job: Job, *, reads_data: bool) -> dict[str, str]:
    """Returns a value for each setting or input that decides what the job trains.

    A value that is a `Key` also matches the spellings that earlier releases stored in backups.
    """
    train, content = job.train, partial(_content, job.root)
    fingerprint = {"model.base": _base_key(job)}
    if job.data and reads_data:
        keys = [
            _sources_key(job.data.train, files_of, content),
            _sources_key(job.data.train, _files_without_new_kinds, _ends),
        ]
        keys.append(_sources_key(job.data.train, _files_in_0_1, _ends))
        spellings = (spelling for key in keys for spelling in key.spellings)
        fingerprint |= {"data.train": Key(*spellings), "data.max_length": str(job.data.max_length)}
        if others := _other_data_settings(job.data, content):
            fingerprint["data.settings"] = canonical_json(others)
    if train.weights_dtype != "fp32":
        fingerprint["train.weights_dtype"] = train.weights_dtype
    if train.script:
        fingerprint |= {"train.script": Path(train.script).name, "train.script_args": literal_key(train.script_args)}
    if train.script_config:  # Only a hash is kept, because the user's file may hold a secret.
        fingerprint["train.script_config"] = _key(essentials(job.script_settings))
    replay = job.data and job.data.replay
    fingerprint |= {"data.replay": f"{replay.share:g}"} if replay else {}
    fingerprint |= {name: key_of(_without_folders(value)) for name, value in job.later_settings.items()}
    if train.from_scratch:
        fingerprint["train.from_scratch"] = "true"
    for section, settings in (("args", train.args), ("megatron", train.megatron.model_dump(exclude_defaults=True))):
        fingerprint |= {f"train.{section}.{key}": _shown(value) for key, value in essentials(settings)}
    return fingerprint


def _files_without_new_kinds(source: DataSource) -> list[Path]:
    """Returns a source's files without those of the kinds that regraft reads only since release 0.2."""
    return [path for path in files_of(source) if kind_of(path) not in _NEW_IN_0_2]


def _files_in_0_1(source: DataSource) -> list[Path]:
    """Returns the data files that regraft 0.1 hashed for a backup's fingerprint: fewer file types, and every split."""
    path = Path(source.path)
    if not path.is_absolute():
        return []
    if path.is_dir():
        files = [
            file
            for file in path.rglob("*")
            if file.suffix.lower() in _SUFFIXES_IN_0_1
            and file.stem.lower() != "readme"
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
        ]
    else:
        files = [path] if path.exists() else list(paths_matching(path))
    return sorted(file for file in files if file.is_file())


def _without_folders(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_folders, value))
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def texts_fingerprint(job: Job) -> dict[str, str]:
    """Returns a hash of each file of training texts that `synthesize` generated, so that a user's edit to one shows."""
    paths = (Path(source.path) for source in (job.written.texts, job.written.replay) if source)
    return {str(path.relative_to(job.root)): _content(job.root, [path]) for path in paths if path.is_file()}


def base_unless_moved(job: Job) -> str | None:
    """Returns `model.base`, or None if it is a local folder with the same model files that the run last trained from.

    With None, the caller does not compare the base model's path, so moving that folder does not count as a change.
    """
    recorded = [attempt.fingerprints.get("model.base") for attempt in read_attempts(job.root)]
    is_local = str(job.model.base).startswith("/")
    return None if is_local and recorded and fits(_base_key(job), recorded[-1]) else job.model.base


def _base_key(job: Job) -> str:
    base = job.model.base or ""
    if not (base.startswith("/") and Path(base).is_dir()):
        return base
    files = sorted(path for path in Path(base).iterdir() if is_model_file(path.name))
    return Key(_content(job.root, files), _ends(files))


def _other_data_settings(data: DataSettings, content: Content) -> dict[str, object]:
    """Returns the `data` settings that affect training and are not at their default, except `max_length`."""
    names = {"validation_fraction", "deduplicate", "isolate_documents", "text_field", "messages_field"}
    settings = data.model_dump(include=names, exclude_defaults=True)
    own = [source.model_dump(include={"text_field", "encoding"}, exclude_none=True) for source in data.train]
    if any(own):
        settings["train"] = own
    if data.replay and data.replay.corpus:
        settings["replay.corpus"] = _sources_key([data.replay.corpus], files_of, content)
    return settings


def _sources_key(
    sources: Iterable[DataSource], list_files: Callable[[DataSource], list[Path]], content: Content
) -> Key:
    return _key(
        [(content(list_files(source)) or source.path, source.weight, source.name, source.split) for source in sources]
    )


def _key(facts: object) -> Key:
    return Key(key_of(facts), literal_key(facts))


def _shown(value: object) -> Key:
    """Returns a training setting's value as text, in the form that is stored in the run's fingerprint.

    Of a path, only the last part is kept: a backup may be public, and a path changes with the machine.
    """
    spellings = (form if isinstance(form, str) else canonical_json(form) for form in (_without_folders(value), value))
    return Key(*spellings, str(value))


def essentials(settings: dict[str, object]) -> list[tuple[str, object]]:
    """Returns the trainer's settings that decide what is trained, as sorted pairs of a name and a value.

    Settings that change with the machine or the run's length, such as the micro-batch and `max_steps`, are left out.
    """
    kept = sorted((str(key), value) for key, value in settings.items() if not _INCIDENTAL.fullmatch(str(key)))
    return [(key, essentials(value) if isinstance(value, dict) else value) for key, value in kept]


def _content(root: Path, files: list[Path]) -> str:
    """Returns a hash of every byte of the files. The hash is cached under ROOT until one of the files is touched."""
    if not files:
        return ""
    statuses = [(str(path), path.stat()) for path in files]
    stamps = [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in statuses]
    if (stored := root / TOKEN_CACHE / f"content-v1-{key_of(stamps)}").is_file():
        return stored.read_text()
    content = f"content {key_of([record_of_file(path).hash for path in files])}"
    if root.is_dir():
        with suppress(OSError):  # The hash is then computed again next time.
            replace_file(stored, content.encode())
    return content


def _ends(files: Iterable[Path]) -> str:
    """Returns the quick hash that regraft 0.1 stored for a list of files, so that its fingerprints still match.

    It covers every file's size, and the first and last 64 KiB of the first 100 files.
    """
    samples = []
    for index, path in enumerate(files):
        size, ends = path.stat().st_size, b""
        if index < _FILES_SAMPLED:
            with path.open("rb") as file:
                ends = file.read(_SAMPLE_BYTES) + os.pread(file.fileno(), _SAMPLE_BYTES, max(size - _SAMPLE_BYTES, 0))
        samples.append((size, xxhash.xxh3_64_hexdigest(ends)))
    return f"files {literal_key(samples)}" if samples else ""

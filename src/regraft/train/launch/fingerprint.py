"""What tells one run's training from another's on any machine: no path, no time, and nothing about the hardware."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import xxhash

from regraft.checkpoints.layouts.model_files import is_model_file
from regraft.checkpoints.weights.blocks import record_of_file
from regraft.core.errors import InputError
from regraft.core.keys import Key, canonical_json, fits, key_of, literal_key
from regraft.core.storage import replace_file
from regraft.data.files import files_of
from regraft.data.first_release import reading
from regraft.data.settings import TOKEN_CACHE, DataSettings, DataSource
from regraft.run.attempts import read_attempts
from regraft.train.launch.backends import backend_of
from regraft.train.launch.job import Job

# These change with the machine, or when a run is extended, and it is the same run still.
_INCIDENTAL = re.compile(
    r"max_steps|num_train_epochs|(save|logging|eval|dataloader|per_device|ddp|torch_compile)\w*|report_to|run_name"
    r"|gradient_(accumulation_steps|checkpointing\w*)|activation_checkpointing|disable_tqdm|output_dir"
    r"|log_interval|wandb_project|task_uuid|data_cache_path|batch_size|activation_checkpoint"
)
_SAMPLE_BYTES = 1 << 16
_FILES_SAMPLED = 100

Content = Callable[[list[Path]], str]


def run_fingerprint(job: Job) -> dict[str, str]:
    train, content = job.train, partial(_content, job.root)
    fingerprint = {"model.base": _base_key(job)}
    if job.data and backend_of(job).reads_data:
        keys = [_sources_key(job.data.train, files_of, content), _sources_key(job.data.train, files_of, _ends)]
        with suppress(InputError):  # The first release read fewer kinds of file, and every split.
            keys.append(_sources_key(job.data.train, reading.files_of, _ends))
        spellings = (each for key in keys for each in key.spellings)
        fingerprint |= {"data.train": Key(*spellings), "data.max_length": str(job.data.max_length)}
        if others := _other_data_settings(job.data, content):
            fingerprint["data.settings"] = canonical_json(others)
    if train.weights_dtype != "fp32":
        fingerprint["train.weights_dtype"] = train.weights_dtype
    if train.script:
        fingerprint |= {"train.script": Path(train.script).name, "train.script_args": literal_key(train.script_args)}
    if train.script_config:  # By its key, since the user's own file may hold a secret.
        fingerprint["train.script_config"] = _key(essentials(job.script_settings))
    replay = job.data and job.data.replay
    fingerprint |= {"data.replay": f"{replay.share:g}"} if replay else {}
    fingerprint |= {name: key_of(_without_folders(value)) for name, value in job.later_settings.items()}
    if train.from_scratch:
        fingerprint["train.from_scratch"] = "true"
    for section, settings in (("args", train.args), ("megatron", train.megatron.model_dump(exclude_defaults=True))):
        fingerprint |= {f"train.{section}.{key}": _shown(value) for key, value in essentials(settings)}
    return fingerprint


def _without_folders(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_folders(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_folders, value))
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def texts_fingerprint(job: Job) -> dict[str, str]:
    """The content of the generated files that are trained on, which the user may have edited."""
    paths = (Path(each.path) for each in (job.written.texts, job.written.replay) if each)
    return {str(path.relative_to(job.root)): _content(job.root, [path]) for path in paths if path.is_file()}


def base_unless_moved(job: Job) -> str | None:
    """`model.base`, or None if it holds the very files that this run was trained from, wherever they lay then."""
    recorded = [each.fingerprints.get("model.base") for each in read_attempts(job.root)]
    is_local = str(job.model.base).startswith("/")
    return None if is_local and recorded and fits(_base_key(job), recorded[-1]) else job.model.base


def _base_key(job: Job) -> str:
    base = job.model.base or ""
    if not (base.startswith("/") and Path(base).is_dir()):
        return base
    files = sorted(each for each in Path(base).iterdir() if is_model_file(each.name))
    return Key(_content(job.root, files), _ends(files))


def _other_data_settings(data: DataSettings, content: Content) -> dict[str, object]:
    """Those that decide what is trained on, where they differ from the defaults."""
    names = {"validation_fraction", "deduplicate", "isolate_documents", "text_field", "messages_field"}
    settings = data.model_dump(include=names, exclude_defaults=True)
    own = [each.model_dump(include={"text_field", "encoding"}, exclude_none=True) for each in data.train]
    if any(own):
        settings["train"] = own
    if data.replay and data.replay.corpus:
        settings["replay.corpus"] = _sources_key([data.replay.corpus], files_of, content)
    return settings


def _sources_key(
    sources: Iterable[DataSource], list_files: Callable[[DataSource], list[Path]], content: Content
) -> Key:
    return _key([(content(list_files(each)) or each.path, each.weight, each.name, each.split) for each in sources])


def _key(facts: object) -> Key:
    return Key(key_of(facts), literal_key(facts))


def _shown(value: object) -> Key:
    """A destination may be public, and a path changes with the machine, so a path shows as its last part."""
    spellings = (each if isinstance(each, str) else canonical_json(each) for each in (_without_folders(value), value))
    return Key(*spellings, str(value))


def essentials(settings: dict[str, object]) -> list[tuple[str, object]]:
    """The settings that decide what is trained, without those that change with the machine or the budget."""
    kept = sorted((str(key), value) for key, value in settings.items() if not _INCIDENTAL.fullmatch(str(key)))
    return [(key, essentials(value) if isinstance(value, dict) else value) for key, value in kept]


def _content(root: Path, files: list[Path]) -> str:
    """A hash of every byte of the files. ROOT keeps it for as long as none of them is touched."""
    if not files:
        return ""
    statuses = [(str(path), path.stat()) for path in files]
    stamps = [(name, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, each in statuses]
    if (stored := root / TOKEN_CACHE / f"content-v1-{key_of(stamps)}").is_file():
        return stored.read_text()
    content = f"content {key_of([record_of_file(path).hash for path in files])}"
    if root.is_dir():
        with suppress(OSError):  # It is worked out again next time.
            replace_file(stored, content.encode())
    return content


def _ends(files: Iterable[Path]) -> str:
    """What release 0.1 stored in place of the content: the files' sizes, and the two ends of some."""
    samples = []
    for index, path in enumerate(files):
        size, ends = path.stat().st_size, b""
        if index < _FILES_SAMPLED:
            with path.open("rb") as file:
                ends = file.read(_SAMPLE_BYTES) + os.pread(file.fileno(), _SAMPLE_BYTES, max(size - _SAMPLE_BYTES, 0))
        samples.append((size, xxhash.xxh3_64_hexdigest(ends)))
    return f"files {literal_key(samples)}" if samples else ""

"""The names of the files in a model's or a checkpoint's folder, and a hash that shows when those files change."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

import xxhash

from regraft.checkpoints.weights.index import files_read, find_entry_file, is_named_like_weights

GRAFT_FOLDER = "residued"
LOG_FILE = "merge.log"
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
VOCABULARY_FILES = (
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "tiktoken.model"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *VOCABULARY_FILES,
)
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
TEMPLATE_FOLDER = "additional_chat_templates"
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")

SETTINGS_FILES = {CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES, *TEMPLATE_FILES, *PROCESSOR_FILES}
_WEIGHT_FILE = re.compile(r"(pytorch_|adapter_)?model([-.].*\d)?\.(safetensors|bin)(\.index\.json)?")

_SHARD = r"\w+_(model|optim)_states\.pt|[^/]+\.distcp|\.metadata"
_SHARD_FOLDER = r"global_step\d+|pytorch_model(_fsdp_0)?|model"
_TRAINING_FILE = re.compile(
    r"trainer_state\.json|training_args\.bin|latest|zero_to_(fp32|torch)\.py|pytorch_model_fsdp\.bin"
    r"|(optimizer|scheduler|scaler|sampler|dl_state_dict)\.(pt|bin)|rng_state(_\d+)?\.pth|random_states_\d+\.pkl"
    rf"|(({_SHARD_FOLDER}|optimizer(_0)?)/)?({_SHARD})"
)


def is_graft_or_its_sibling(name: str) -> bool:
    """True if `name` is that of a graft's folder, or of a temporary folder, undo record or older graft beside it."""
    return name.removeprefix(".").startswith(GRAFT_FOLDER)


def is_training_file(name: str) -> bool:
    return _TRAINING_FILE.fullmatch(name) is not None


def is_model_file(name: str) -> bool:
    return name in SETTINGS_FILES or _WEIGHT_FILE.fullmatch(name) is not None


def may_hold_weights(name: str) -> bool:
    return _WEIGHT_FILE.fullmatch(name) is not None or is_named_like_weights(name)


def weight_files(folder: Path) -> list[str]:
    """Returns the names of the files in `folder` that hold the whole model's weights, as opposed to a rank's shards.

    The single weight file, or the index of the weight files, comes first. Any other file that looks like weights is
    taken to be the user's, and is left out.
    """
    if (entry := find_entry_file(folder)) is None:
        return []
    status = entry.stat()
    return _files_read(entry, status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=256)
def _files_read(entry: Path, *version: int) -> list[str]:
    return files_read(entry)


def common_fingerprint(folder: Path) -> str:
    """Returns a hash of the names, sizes and times of a folder's model files and shards. It opens no file."""
    return _hashed(_stamps(folder, top=True) if os.path.lexists(folder) else [])


def fingerprint_of_files(paths: Iterable[Path]) -> str:
    return _hashed(
        [f"{path.name} {(status := path.stat()).st_size} {status.st_mtime_ns}" for path in paths if path.is_file()]
    )


def fingerprint_of_listing(files: Mapping[str, tuple[int, int]]) -> str:
    """Returns the hash that `common_fingerprint` gives for a checkpoint, from a list of its files and not the disk.

    `files` maps each file's name to its size and modification time.
    """
    counted = (name for name in files if len(files) == 1 or _is_stamped(Path(name).name, top="/" not in name))
    return _hashed([f"{Path(name).name} {files[name][0]} {files[name][1]}" for name in counted])


def _is_stamped(name: str, *, top: bool) -> bool:
    return bool(re.fullmatch(_SHARD, name) or (top and (is_model_file(name) or is_named_like_weights(name))))


def _hashed(stamps: list[str]) -> str:
    return xxhash.xxh3_128_hexdigest(os.fsencode("\n".join(sorted(stamps))))


def _stamps(folder: Path, *, top: bool) -> list[str]:
    stamps: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if entry.is_dir():
                # A ZeRO tag can have any name.
                may_hold_shards = top and not is_graft_or_its_sibling(name)
                stamps += _stamps(Path(entry.path), top=False) if may_hold_shards and os.access(entry, os.R_OK) else ()
            elif entry.is_file() and _is_stamped(name, top=top):
                status = entry.stat()
                stamps.append(f"{name} {status.st_size} {status.st_mtime_ns}")
    return stamps

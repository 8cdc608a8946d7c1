"""The names of the files that make up a transformers model folder."""

import os
import re
from pathlib import Path

import xxhash

CONFIG = "config.json"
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

_SETTINGS_FILES = {CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES, *TEMPLATE_FILES, *PROCESSOR_FILES}
_WEIGHT_FILE = re.compile(r"(pytorch_|adapter_)?model([-.].*\d)?\.(safetensors|bin)(\.index\.json)?")


def is_model_file(name: str) -> bool:
    return name in _SETTINGS_FILES or _WEIGHT_FILE.fullmatch(name) is not None


def fingerprint(folder: Path) -> str:
    """Changes when any file that a graft reads is rewritten. Looks at names, sizes and times; opens nothing."""
    stamps = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if (is_model_file(entry.name) or entry.name.endswith(".safetensors")) and entry.is_file():
                status = entry.stat()
                stamps.append(f"{entry.name} {status.st_size} {status.st_mtime_ns}")
    return xxhash.xxh3_128_hexdigest(os.fsencode("\n".join(sorted(stamps))))

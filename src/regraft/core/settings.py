"""What the settings models of all packages share."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    ValidationInfo,
    model_validator,
)

from regraft.core import hub
from regraft.core.masking import masked_words, secret_keys

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")
DOCUMENT_SUFFIXES = (".pdf", ".docx", ".html", ".htm", ".xhtml")
DATA_SUFFIXES = (*RECORD_SUFFIXES, *TEXT_SUFFIXES, *DOCUMENT_SUFFIXES, *COMPRESSIONS)
_SECRET_OPTION = re.compile(r"--([\w-]*[_-])?(token|password|secret|api[_-]?key)(=.*)?")
_TOKENIZER_OPTION = re.compile(r"--(pad|eos|bos|unk|sep|cls|mask)[_-]token")


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_section(cls, given: Any) -> Any:
        """In YAML, a section with nothing under it is null."""
        return {} if given is None else given


def as_text(given: Any) -> Any:
    is_spelled_out = isinstance(given, os.PathLike) or (isinstance(given, int) and not isinstance(given, bool))
    return str(given) if is_spelled_out else given


def words_without_secrets(given: list[Any]) -> list[str]:
    """A command's arguments."""
    words = [str(word).lower() if isinstance(word, bool) else str(word) for word in given]
    for word in words:
        if _SECRET_OPTION.fullmatch(word) and not _TOKENIZER_OPTION.match(word):
            raise ValueError(f"{word.split('=')[0]} would be stored and shown in clear. Pass it in a variable")
    return words


def refuse_secrets(section: dict[str, Any], fix: str) -> dict[str, Any]:
    """Returns a section of free-form settings, unless something in it looks like a secret."""
    if key := next(secret_keys(section), None):
        raise ValueError(f"`{key}` looks like a secret, and a config is stored and shown in clear. {fix}")
    return section


def absolute(path: str, info: ValidationInfo) -> str:
    """The validation context is the folder that relative paths start from. A deployment's run has none."""
    if not path.strip() or "\0" in path:
        raise ValueError("must be a path")
    path = os.path.expanduser(path)
    if not os.path.isabs(path) and info.context is None:
        raise ValueError(f"{path} must be an absolute path, because a deployment's run starts in a temporary folder")
    return os.path.abspath(Path(info.context or "", path))


def _absolute_or_hub_id(name: str, info: ValidationInfo) -> str:
    return name if hub.is_hub_id(name, info.context or Path()) else absolute(name, info)


def is_data_file(name: str) -> bool:
    """`data/corpus.jsonl` has the form of a hub id, but is surely a file."""
    return "/" not in name or Path(name).suffix.lower() in DATA_SUFFIXES


def _data_path(name: str, info: ValidationInfo) -> str:
    return absolute(name, info) if is_data_file(name) else _absolute_or_hub_id(name, info)


DataPath = Annotated[str, BeforeValidator(as_text), AfterValidator(_data_path)]
LocalPath = Annotated[str, BeforeValidator(as_text), AfterValidator(absolute)]
PathOrHubId = Annotated[str, BeforeValidator(as_text), AfterValidator(_absolute_or_hub_id)]
# A command's words. As JSON, which is how they are stored and how Prefect shows them, they hold no secret.
Arguments = Annotated[list[str], PlainSerializer(masked_words, list[str], when_used="json")]

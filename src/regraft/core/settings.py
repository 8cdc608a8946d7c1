"""The base class, the field types and the checks that the settings of all packages share."""

import os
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
from regraft.core.masking import is_surely_a_secret_option, masked_words, secret_keys

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")
OFFICE_SUFFIXES = (".docx", ".pptx", ".xlsx", ".odt", ".odp", ".ods")
DOCUMENT_SUFFIXES = (".pdf", *OFFICE_SUFFIXES, ".html", ".htm", ".xhtml", ".epub", ".mdx", ".ipynb", ".man")
DATA_SUFFIXES = (*RECORD_SUFFIXES, *TEXT_SUFFIXES, *DOCUMENT_SUFFIXES, *COMPRESSIONS)


class Settings(BaseModel):
    """The base class of every section of a config. A section is frozen, and an unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_section(cls, given: Any) -> Any:
        """Treats null as an empty section, because YAML reads a heading with nothing under it as null."""
        return {} if given is None else given


def as_text(given: Any) -> Any:
    """Returns a path object or an integer as text, and any other value unchanged. A folder may be named `2024`."""
    is_spelled_out = isinstance(given, os.PathLike) or (isinstance(given, int) and not isinstance(given, bool))
    return str(given) if is_spelled_out else given


def words_without_secrets(given: list[Any]) -> list[str]:
    """Returns a command's arguments as text. Raises ValueError for an option that surely holds a secret."""
    words = [str(word).lower() if isinstance(word, bool) else str(word) for word in given]
    for word in words:
        if is_surely_a_secret_option(option := word.partition("=")[0]):
            raise ValueError(f"{option} would be stored and shown in clear. Pass it in a variable")
    return words


def refuse_secrets(section: dict[str, Any], fix: str) -> dict[str, Any]:
    """Returns a section of free-form settings unchanged. Raises ValueError if a value in it looks like a secret."""
    if key := next(secret_keys(section), None):
        raise ValueError(f"`{key}` looks like a secret, and a config is stored and shown in clear. {fix}")
    return section


def absolute(path: str, info: ValidationInfo) -> str:
    """Returns a path from a config as an absolute path.

    A relative path starts from the folder in pydantic's validation context. A run that a Prefect deployment starts has
    no such folder, so a relative path raises ValueError there.
    """
    if not path.strip() or "\0" in path:
        raise ValueError("must be a path")
    path = os.path.expanduser(path)
    if not os.path.isabs(path) and info.context is None:
        raise ValueError(f"{path} must be an absolute path, because a deployment's run starts in a temporary folder")
    return os.path.abspath(Path(info.context or "", path))


def _absolute_or_hub_id(name: str, info: ValidationInfo) -> str:
    return name if hub.is_hub_id(name, info.context or Path()) else absolute(name, info)


def is_data_file(name: str) -> bool:
    """True if a data source's `name` is a local data file, and not the id of a dataset on the Hugging Face hub.

    The suffix decides, because a name such as `data/corpus.jsonl` has the form of both.
    """
    return "/" not in name or Path(name).suffix.lower() in DATA_SUFFIXES


def _data_path(name: str, info: ValidationInfo) -> str:
    return absolute(name, info) if is_data_file(name) else _absolute_or_hub_id(name, info)


DataPath = Annotated[str, BeforeValidator(as_text), AfterValidator(_data_path)]
LocalPath = Annotated[str, BeforeValidator(as_text), AfterValidator(absolute)]
PathOrHubId = Annotated[str, BeforeValidator(as_text), AfterValidator(_absolute_or_hub_id)]
# A command's words. Their secrets are masked in JSON, which is how they are stored and how Prefect shows them.
Arguments = Annotated[list[str], PlainSerializer(masked_words, list[str], when_used="json")]

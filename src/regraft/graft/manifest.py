"""Reads and writes regraft.json, the manifest of a graft or a residual: its inputs, and its files' hashes."""

import json
from collections.abc import Hashable
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import xxhash

from regraft.checkpoints.weights.blocks import FileRecord
from regraft.core.errors import DamagedOutputError, InputError, UsageError
from regraft.core.storage import json_bytes, leaves_folder, parse_json, read_small_file, refuse_later_format
from regraft.graft.options import GraftOptions, kind_of

if TYPE_CHECKING:
    from pydantic import TypeAdapter

MANIFEST = "regraft.json"
# Only a blend is written as version 2, because a reader of version 1 would take it for a plain graft.
FORMAT_VERSION = 2
MARKER = "regraft"  # The key, in each weight file's metadata, that holds the output's kind.

# `regraft ungraft` writes the kind "checkpoint", and `regraft export --to adapter` the kind "adapter".
Kind = Literal["graft", "residual", "export", "checkpoint", "adapter"]
Listing = TypeVar("Listing")  # A dataclass with `files`.


@dataclass(frozen=True)
class InputRecord:
    """The path or hub id of a model that a graft or a residual was made from, and which version of it was read."""

    location: str  # An absolute path or a hub id.
    fingerprint: str  # For a hub id, its commit.

    @property
    def pinned(self) -> str:
        """The input model's path, or its hub id with `@` and the commit that was read."""
        return self.location if self.location.startswith("/") else f"{self.location.split('@')[0]}@{self.fingerprint}"


@dataclass
class Report:
    """The part of a manifest that says what became of each tensor, and what the user should know."""

    read_from: str = ""  # Which of the checkpoint's weights were read, since a checkpoint can hold several forms.
    grafted: list[str] = field(default_factory=list)
    partly_grafted: dict[str, str] = field(default_factory=dict)
    passed_through: list[str] = field(default_factory=list)
    from_instruct: list[str] = field(default_factory=list)
    tied: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    kept_in_fp32: list[str] = field(default_factory=list)
    # The matrices that are unrelated to the base's, although the rest are related.
    unrelated: list[str] = field(default_factory=list)
    # Set only if the checkpoint's and the instruct model's position settings differ.
    rope: dict[str, Any] | None = None
    # Each setting in which the two models differ, with the value that was written. None in the first release's outputs.
    settings: dict[str, dict[str, Any]] | None = None
    scale_curve: list[dict[str, float]] = field(default_factory=list)  # Each scale tried, with its scores.
    partial: bool = False
    doubtful_lineage: bool = False
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Manifest:
    """The content of regraft.json: how a graft, residual or other output was made, and each file's size and hash."""

    kind: Kind
    created: str
    inputs: dict[str, InputRecord]
    options: GraftOptions
    files: dict[str, FileRecord]
    report: Report

    @property
    def size(self) -> int:
        return sum(record.size for record in self.files.values())

    @property
    def checkpoints(self) -> list[InputRecord]:
        return [record for role, record in self.inputs.items() if kind_of(role) == "checkpoint"]

    @property
    def is_blend(self) -> bool:
        return self.options.is_blend or len(self.checkpoints) > 1

    def to_bytes(self) -> bytes:
        # The report is kept out of asdict, which would copy each of its many tensor names.
        fields = asdict(replace(self, report=Report()))
        if not self.is_blend:
            del fields["options"]["domain_scale"], fields["options"]["plus"]
        return sealed({"format_version": FORMAT_VERSION if self.is_blend else 1, **fields, "report": vars(self.report)})


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder}: has no {MANIFEST}, so regraft did not write it. Name a graft or a residual.")
    return parse_manifest(read_small_file(path), path)


def parse_manifest(raw: bytes, path: object) -> Manifest:
    damaged = DamagedOutputError(f"{path}: is damaged or was edited. Restore it, or make the output again.")
    return parse_sealed(raw, path, Manifest, FORMAT_VERSION, damaged)


def sealed(content: dict[str, Any]) -> bytes:
    """Returns `content` as JSON with a checksum, so that damage or an edit shows when it is read."""
    return json_bytes(content | {"checksum": _checksum(content)})


def parse_sealed(raw: bytes, path: object, kind: type[Listing], version: int, damaged: Exception) -> Listing:
    """Parses JSON with a checksum, as `sealed` writes it, into the dataclass `kind`.

    Raises the error `damaged` if the checksum or a field is wrong.
    """
    try:
        content = parse_json(raw, path)
    except InputError:
        raise damaged from None
    refuse_later_format(path, content.get("format_version"), version)
    if content.pop("checksum", None) != _checksum(content):
        raise damaged
    try:
        listing: Listing = _adapter(cast(Hashable, kind)).validate_python(content)
    except (ValueError, UsageError):
        raise damaged from None
    if any(map(leaves_folder, content["files"])):
        raise damaged
    return listing


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


@cache
def _adapter(kind: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(kind)

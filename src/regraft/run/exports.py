"""The GGUF files beside a graft: what its manifest lists, which are still as written, and how they scored."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path

from regraft.checkpoints.layouts.places import export_of
from regraft.checkpoints.weights.blocks import FileRecord, record_of_bytes, record_of_file
from regraft.core.errors import DamagedOutputError, InputError, LaterFormatError, RegraftError
from regraft.core.storage import read_small_file
from regraft.graft.manifest import parse_sealed, sealed
from regraft.run.scores import Scores

EXPORT_MANIFEST = "regraft-export.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class ExportManifest:
    created: str
    graft: str  # The key of its content. Empty for a model that regraft did not write.
    types: dict[str, str]  # The GGUF file of each.
    files: dict[str, FileRecord]

    @property
    def size(self) -> int:
        return sum(record.size for record in self.files.values())

    def to_bytes(self) -> bytes:
        return sealed({"format_version": FORMAT_VERSION, **asdict(self)})


@dataclass(frozen=True)
class Export:
    manifest: ExportManifest
    files: dict[str, FileRecord]  # Those that are as they were written, and last the manifest.
    scores: dict[str, Scores] = field(default_factory=dict)  # By type.

    @property
    def is_whole(self) -> bool:
        """A Modelfile is the user's to edit."""
        return all(name in self.files for name in self.manifest.types.values())

    def hash_of(self, kind: str) -> str:
        return self.manifest.files[self.manifest.types[kind]].hash


def scores_name(name: str, kind: str) -> str:
    return f"{name}.{kind}"


def parse_export_manifest(raw: bytes, path: object) -> ExportManifest:
    damaged = DamagedOutputError(
        f"{path}: is damaged or was edited. Delete it and the files beside it, and export again."
    )
    return parse_sealed(raw, path, ExportManifest, FORMAT_VERSION, damaged)


def read_export_manifest(path: Path, listing: Path | None = None) -> ExportManifest:
    manifest = parse_export_manifest(read_small_file(path), path) if path.is_file() else None
    if manifest is None or (listing and listing.name not in manifest.files):
        raise InputError(f"{listing or path.parent}: no {EXPORT_MANIFEST} lists it, so regraft did not write it.")
    return manifest


def read_export(graft: Path) -> Export | None:
    """Whatever graft it was made from. Only a file that is newer than the manifest is hashed."""
    path = export_of(graft) / EXPORT_MANIFEST
    try:
        raw, written = read_small_file(path), path.stat().st_mtime_ns
        manifest = parse_export_manifest(raw, path)
    except LaterFormatError:
        raise
    except (OSError, RegraftError):
        return None
    files = {name: each for name, each in manifest.files.items() if _is_as_written(path.with_name(name), each, written)}
    return Export(manifest, files | {EXPORT_MANIFEST: record_of_bytes(raw)})


def _is_as_written(path: Path, record: FileRecord, written_ns: int) -> bool:
    with suppress(OSError):
        status = path.lstat()
        is_older = status.st_mtime_ns <= written_ns
        return status.st_size == record.size and (is_older or _cached_record(path, status.st_ctime_ns) == record)
    return False


@lru_cache(maxsize=4096)
def _cached_record(path: Path, version: int) -> FileRecord:
    return record_of_file(path)

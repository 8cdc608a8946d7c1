"""A graft's variants: the same model in another file format, such as a GGUF file of each quantisation.

They lie in one folder beside the graft, with a manifest of their own. They are scored and published with their graft,
count in its gate, and are deleted with it. A stage writes them, and this module reads and checks them.
"""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path

from regraft.checkpoints.layouts.places import variants_of
from regraft.checkpoints.weights.blocks import FileRecord, record_of_bytes, record_of_file
from regraft.core.errors import DamagedOutputError, InputError, LaterFormatError, RegraftError, explaining_os_errors
from regraft.core.storage import read_small_file
from regraft.graft.manifest import parse_sealed, sealed
from regraft.graft.verify import check_files
from regraft.run.scores import Scores

VARIANTS_MANIFEST = "regraft-export.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class VariantsManifest:
    created: str
    graft: str  # The content key of the graft that they were made from. Empty for a model that regraft did not write.
    types: dict[str, str]  # The file of each variant, by its type.
    files: dict[str, FileRecord]

    @property
    def size(self) -> int:
        return sum(record.size for record in self.files.values())

    def to_bytes(self) -> bytes:
        return sealed({"format_version": FORMAT_VERSION, **asdict(self)})


@dataclass(frozen=True)
class Variants:
    manifest: VariantsManifest
    files: dict[str, FileRecord]  # The files that are still as they were written. The manifest is the last of them.
    scores: dict[str, Scores] = field(default_factory=dict)  # By type.

    @property
    def is_whole(self) -> bool:
        """True if each variant's model file is unchanged. Other files, such as a Modelfile, are the user's to edit."""
        return all(name in self.files for name in self.manifest.types.values())

    @property
    def gate_failures(self) -> list[str]:
        return [f"as {kind}, {failure}" for kind, scores in self.scores.items() for failure in scores.gate_failures]

    def hash_of(self, kind: str) -> str:
        return self.manifest.files[self.manifest.types[kind]].hash


def scores_name(name: str, kind: str) -> str:
    """Returns the name under which the scores of a model's variant are stored."""
    return f"{name}.{kind}"


def parse_variants_manifest(raw: bytes, path: object) -> VariantsManifest:
    damaged = DamagedOutputError(
        f"{path}: is damaged or was edited. Delete it, and the GGUF files and Modelfiles that were exported with it. "
        "Then run the command that exported them again."
    )
    return parse_sealed(raw, path, VariantsManifest, FORMAT_VERSION, damaged)


def read_variants(graft: Path) -> Variants | None:
    """Reads the variants beside a graft, even if they were made from an earlier graft in that place."""
    path = variants_of(graft) / VARIANTS_MANIFEST
    try:
        raw, written = read_small_file(path), path.stat().st_mtime_ns
        manifest = parse_variants_manifest(raw, path)
    except LaterFormatError:
        raise
    except (OSError, RegraftError):
        return None
    files = {name: file for name, file in manifest.files.items() if _is_as_written(path.with_name(name), file, written)}
    return Variants(manifest, files | {VARIANTS_MANIFEST: record_of_bytes(raw)})


def _is_as_written(path: Path, record: FileRecord, written_ns: int) -> bool:
    """True if a file still has the size and hash that its manifest gives.

    The manifest is written last, so only a file that is newer than the manifest needs to be hashed.
    """
    with suppress(OSError):
        status = path.lstat()
        is_older = status.st_mtime_ns <= written_ns
        return status.st_size == record.size and (is_older or _cached_record(path, status.st_ctime_ns) == record)
    return False


@lru_cache(maxsize=4096)
def _cached_record(path: Path, version: int) -> FileRecord:
    return record_of_file(path)


def manifest_beside(file: Path) -> Path:
    return file.with_name(f"{file.name}.{VARIANTS_MANIFEST}")


def read_variants_manifest(path: Path, listing: Path | None = None) -> VariantsManifest:
    """Reads the manifest of exported GGUF files. Raises if there is none, or if it does not list the file `listing`."""
    manifest = parse_variants_manifest(read_small_file(path), path) if path.is_file() else None
    if manifest is None or (listing and listing.name not in manifest.files):
        raise InputError(f"{listing or path.parent}: no {VARIANTS_MANIFEST} lists it, so regraft did not write it.")
    return manifest


def verify_variants(path: Path) -> VariantsManifest:
    """Checks a GGUF file, or the folder that holds a graft's GGUF files, against its manifest."""
    folder = path if path.is_dir() else path.parent
    own = manifest_beside(path)
    with explaining_os_errors(path):
        manifest = read_variants_manifest(
            own if own.is_file() else folder / VARIANTS_MANIFEST, None if path.is_dir() else path
        )
        check_files(folder, manifest.files)
    return manifest

"""Reads and names an undo record's folder and its undo.json. This module imports nothing heavy.

The folder is named after the checkpoint, the graft and the graft's inputs. So a new record can be written beside an old
one, and renaming the graft into place switches from the old record to the new.
"""

import glob
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from regraft.checkpoints.layouts.places import BESIDE_A_GRAFT
from regraft.checkpoints.weights.blocks import FileRecord
from regraft.core.errors import DamagedOutputError
from regraft.core.formatting import few
from regraft.core.keys import key_of
from regraft.core.storage import hidden_sibling, read_small_file
from regraft.graft.manifest import InputRecord, Manifest, parse_sealed, sealed
from regraft.graft.verify import changed_files, wrong_sizes

FORMAT_VERSION = 2  # Only a blend's record is written as version 2, because its pieces have terms.
RECORD = "undo.json"
TENSORS = "tensors.json.zst"
CORRECTIONS = "corrections"
KEPT = "files"  # The checkpoint's small files as they were, or a LoRA adapter whole.


@dataclass(frozen=True)
class UndoRecord:
    """The content of an undo record's undo.json: which checkpoint it rebuilds, from what, and its files' hashes."""

    checkpoint: str  # The checkpoint's fingerprint.
    graft: str  # The hash of the graft's weight files.
    inputs: dict[str, InputRecord]  # The inputs that the prediction reads, and where they were.
    read_from: str
    rounded: bool  # Whether fp32 values come back as bf16.
    files: dict[str, FileRecord]
    # The sizes of the checkpoint's weight files that the graft did not read, and that clean-up therefore left.
    left: dict[str, int]
    # If true, every input is needed in its own role: a pair of models cannot stand in for a residual.
    blend: bool = False

    @property
    def size(self) -> int:
        return sum(record.size for record in self.files.values())

    @property
    def kept(self) -> list[str]:
        return [name.removeprefix(f"{KEPT}/") for name in self.files if name.startswith(f"{KEPT}/")]

    def to_bytes(self) -> bytes:
        fields = {name: value for name, value in asdict(self).items() if name != "blend" or self.blend}
        return sealed({"format_version": FORMAT_VERSION if self.blend else 1, **fields})


def graft_hash(manifest: Manifest) -> str:
    """Returns the hash of a graft's weights. An undo record needs no other file of the graft."""
    return key_of({name: record.hash for name, record in manifest.files.items() if name.endswith(".safetensors")})


def record_folder(graft: Path, manifest: Manifest) -> Path:
    """Returns the folder where this graft's undo record is, or would be."""
    inputs = {role: [record.location, record.fingerprint] for role, record in manifest.inputs.items()}
    return graft.with_name(f"{_prefix_of(graft, manifest)}{key_of([graft_hash(manifest), inputs])}")


def records_of(graft: Path) -> list[Path]:
    """Returns the folders of all undo records beside a graft, including those of older grafts that were set aside."""
    return sorted(path.parent for path in graft.parent.glob(f"{glob.escape(_prefix_of(graft))}*/{RECORD}"))


def read_record(folder: Path) -> UndoRecord:
    path = folder / RECORD
    if not path.is_file():
        raise damaged(folder, [RECORD])
    return parse_sealed(read_small_file(path), path, UndoRecord, FORMAT_VERSION, damaged(folder, [RECORD]))


def check_files(folder: Path, record: UndoRecord) -> None:
    """Raises DamagedOutputError if a file of the undo record in `folder` has changed since it was written.

    Of the large file `corrections` it checks only the size, because its blocks are checked as they are used.
    """
    small = {name: file for name, file in record.files.items() if name != CORRECTIONS}
    if changed := changed_files(folder, small) or wrong_sizes(folder, record.files):
        raise damaged(folder, changed)


def damaged(folder: Path, names: list[str]) -> DamagedOutputError:
    return DamagedOutputError(f"{folder}: {few(names)} is missing or damaged. Restore the undo record from the backup.")


def superseded(graft: Path, manifest: Manifest) -> list[Path]:
    """Returns the folders of the undo records that belong to other grafts of this graft's checkpoint.

    They are all undo records beside `graft` for the same version of the checkpoint, except the one that belongs to the
    graft that `manifest` describes.
    """
    records = graft.parent.glob(f"{glob.escape(_prefix_of(graft, manifest))}*")
    return [path for path in records if path != record_folder(graft, manifest)]


def discard(folder: Path) -> None:
    """Deletes the undo record in `folder`. The caller must hold the lock that `owning` takes on the record's graft.

    The record is first renamed to a hidden temporary name, so that it is always either whole or absent.
    """
    with suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(staging_folder(folder)))


def staging_folder(record: Path) -> Path:
    return hidden_sibling(graft_beside(record), "undo")


def graft_beside(sibling: Path) -> Path:
    """Returns the graft's folder, given its undo record or an older graft that was set aside."""
    return sibling.with_name(found[1]) if (found := BESIDE_A_GRAFT.fullmatch(sibling.name)) else sibling


def _prefix_of(graft: Path, manifest: Manifest | None = None) -> str:
    checkpoint = f"{manifest.inputs['checkpoint'].fingerprint[:12]}-" if manifest else ""
    return f"{graft_beside(graft).name}.undo-{checkpoint}"

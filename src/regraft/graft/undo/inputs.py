"""Keeps regraft's own copies, in ROOT/undo-inputs, of the local models and residuals that undo records need.

The user may change or delete the originals at any time. A copy is named after its content, so one copy serves every
record of the run, even after the original has moved. A hub model is pinned by its commit, and needs no copy.
"""

import fcntl
import logging
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Final

from regraft.checkpoints.layouts.model_files import ADAPTER_CONFIG, CONFIG
from regraft.checkpoints.layouts.registry import layout_of
from regraft.checkpoints.weights.blocks import FileRecord, record_of_cached_file
from regraft.core.errors import BusyError, DamagedOutputError, RegraftError, TransientError
from regraft.core.formatting import few, size_text
from regraft.core.keys import key_of
from regraft.core.storage import locked, owning, read_small_file, staged, sync, write_synced
from regraft.graft.manifest import MANIFEST, InputRecord, parse_sealed, sealed
from regraft.graft.options import GraftOptions
from regraft.graft.sources import INSTRUCT_CONFIG, Source
from regraft.graft.verify import changed_files, wrong_sizes

INPUTS: Final = "undo-inputs"
LISTING = "regraft-input.json"
_LOCK = ".lock"  # Held while any copy is written.
_ORIGINALS = "originals"  # This folder in a copy has an empty file for each original that the copy stands for.
FORMAT_VERSION = 1
_FOLDERS_UP = 5  # ROOT is at most this far above a record: ROOT/set-aside/TIME/CHECKPOINT/RECORD, or in a backup.
_FICLONE = 0x40049409

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Listing:
    copied_from: str
    entry: str  # The file to open, for a model that is one file. Empty for a folder.
    files: dict[str, FileRecord]

    def to_bytes(self) -> bytes:
        return sealed({"format_version": FORMAT_VERSION, **asdict(self)})


@dataclass(frozen=True)
class InputCopy:
    """regraft's own copy, in ROOT/undo-inputs, of a model or a residual that is needed to rebuild checkpoints."""

    folder: Path
    listing: _Listing

    @property
    def location(self) -> str:
        """The path of the copied model or residual, to be opened in place of the user's original."""
        return str(self.folder / self.listing.entry)

    @property
    def files(self) -> list[str]:
        originals = (f"{_ORIGINALS}/{path.name}" for path in self.folder.glob(f"{_ORIGINALS}/*"))
        return [*self.listing.files, *originals, LISTING]

    def stands_for(self, original: InputRecord) -> bool:
        return (self.folder / mark_of(original)).exists()


def mark_of(original: InputRecord) -> str:
    """Returns the name of the empty file, in a folder of ROOT/undo-inputs, that marks it as a copy of `original`."""
    return f"{_ORIGINALS}/{key_of([original.location, original.fingerprint])}"


def copies_in(root: Path) -> list[InputCopy]:
    """Returns the copies of models and residuals in `root`/undo-inputs whose files are all there.

    `root` is a run's folder or its backup. In a backup, each copy lies one level deeper.
    """
    copies = []
    listings = (path for depth in ("[!.]*", "[!.]*/files") for path in (root / INPUTS).glob(f"{depth}/{LISTING}"))
    for path in sorted(listings):
        # A damaged copy is skipped. The next clean-up or merge makes it again.
        with suppress(DamagedOutputError, FileNotFoundError):
            listing = parse_sealed(read_small_file(path), path, _Listing, FORMAT_VERSION, DamagedOutputError())
            if not wrong_sizes(path.parent, listing.files):
                copies.append(InputCopy(path.parent, listing))
    return copies


def copies_near(*folders: Path) -> list[InputCopy]:
    """Returns the copied models and residuals in `undo-inputs` of any run or backup that holds one of `folders`."""
    above = dict.fromkeys(parent for folder in folders for parent in folder.absolute().parents[:_FOLDERS_UP])
    return [copy for root in above for copy in copies_in(root)]


def without_a_copy(inputs: Mapping[str, InputRecord], copies: list[InputCopy]) -> dict[str, InputRecord]:
    """Returns, by role, the local models and residuals among `inputs` that have no copy in ROOT/undo-inputs."""
    local = {role: record for role, record in inputs.items() if record.location.startswith("/")}
    return {role: record for role, record in local.items() if not any(copy.stands_for(record) for copy in copies)}


def inputs_of_undo(inputs: Mapping[str, InputRecord], options: GraftOptions) -> dict[str, InputRecord]:
    """Returns those of a graft's inputs whose values its undo record reads.

    Beside a stored residual, the base and the instruct model are read only if the options need their values.
    """
    unread = {"checkpoint"}
    if "instruct" not in inputs or "residual" in inputs:
        unread |= set() if options.needs_base_values else {"base"}
        unread |= set() if options.takes_instruct_values else {"instruct"}
    return {role: record for role, record in inputs.items() if role not in unread}


def bytes_to_copy(originals: Iterable[InputRecord]) -> int:
    """Returns the disk space that copying these models or residuals into ROOT/undo-inputs takes, without reflinks."""
    size = 0
    for location in {original.location for original in originals}:
        with suppress(RegraftError, OSError):
            folder, names = _files_to_copy(Source.locate(location))
            size += sum((folder / name).stat().st_size for name in names)
    return size


def remove_interrupted_copying(root: Path) -> None:
    """Removes the drafts and locks that a killed `keep_copy` has left in ROOT/undo-inputs."""
    folder = root / INPUTS
    if left := [*folder.glob(".*.regraft-*"), *folder.glob(_LOCK)]:
        with suppress(BusyError), locked(folder / _LOCK, folder):
            for key in {path.name.split(".")[1] for path in left if path.name != _LOCK}:
                with owning(folder / key):
                    log.info("%s: removed what an interrupted run left", folder / key)


def keep_copy(root: Path, source: Source, original: InputRecord) -> None:
    """Copies a model or a residual that undo records need into ROOT/undo-inputs, and marks it as a copy of `original`.

    If that folder already has a copy of it, the copy is kept, unless it is damaged.
    """
    before, (origin, names) = source.record(), _files_to_copy(source)
    # The original stays in the page cache, where the copying and the next grafts find it.
    files = {name: record_of_cached_file(origin / name) for name in names}
    folder = root / INPUTS / key_of({name: [record.size, record.hash] for name, record in files.items()})
    folder.parent.mkdir(exist_ok=True)
    with locked(folder.with_name(_LOCK), folder, wait=True), owning(folder):
        if folder not in (copy.folder for copy in copies_in(root)) or changed_files(folder, files):
            listing = _Listing(source.location, "" if source.folder.is_dir() else source.folder.name, files)
            _write_copy(origin, folder, listing)
            size = size_text(sum(record.size for record in files.values()))
            log.info("undo records need %s, so regraft keeps a copy of it, %s, in %s", source.location, size, folder)
        if source.record() != before:
            raise TransientError(
                f"{source.location}: changed while it was copied into {root / INPUTS} for the undo records. "
                "Wait until nothing is writing to it, and run the command again."
            )
        (mark := folder / mark_of(original)).parent.mkdir(exist_ok=True)
        mark.touch()
        for changed in (mark.parent, folder, root):
            sync(changed)


def _write_copy(origin: Path, folder: Path, listing: _Listing) -> None:
    with staged(folder) as draft:
        for name in listing.files:
            _clone(origin / name, draft / name)
        if changed := changed_files(draft, listing.files):
            raise TransientError(
                f"{origin}: {few(changed)} differs from its copy, which regraft has just made for the undo records. "
                "Is something writing to that file?"
            )
        # The new copy stands for the same originals as the damaged copy that it replaces.
        if (folder / _ORIGINALS).is_dir():
            shutil.copytree(folder / _ORIGINALS, draft / _ORIGINALS)
        write_synced(draft / LISTING, listing.to_bytes())


def _files_to_copy(source: Source) -> tuple[Path, list[str]]:
    """Returns the source's folder, and the names of the files in it that are needed to read its tensors."""
    model = layout_of(source.folder)(source.folder, None)
    if model.gathered_files:
        described_by = (CONFIG, INSTRUCT_CONFIG, ADAPTER_CONFIG, MANIFEST) if source.folder.is_dir() else ()
        names = [*model.gathered_files, *described_by]
    else:  # Shards come with files of their layout's own, which say how they fit together.
        names = [name for name in model.files if name not in model.optimizer_files]
    return model.folder, sorted(name for name in names if (model.folder / name).is_file())


def _clone(original: Path, copy: Path) -> None:
    """Copies a file, as a reflink where possible.

    A reflink takes no space and, unlike a hard link, never changes later.
    """
    copy.parent.mkdir(parents=True, exist_ok=True)
    try:
        with original.open("rb") as source, copy.open("wb") as target:
            fcntl.ioctl(target, _FICLONE, source.fileno())
    except OSError:  # This file system has no reflinks, or the original is on another one.
        shutil.copyfile(original, copy)
    sync(copy)

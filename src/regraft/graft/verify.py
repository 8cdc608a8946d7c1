"""`regraft.verify_output`: reads a graft or a residual back, and compares its files with its manifest's hashes."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from regraft.checkpoints.layouts.model_files import may_hold_weights
from regraft.checkpoints.weights.blocks import Advance, FileRecord, Progress, counting, record_of_file
from regraft.checkpoints.weights.index import open_weights
from regraft.core.errors import DamagedOutputError, InputError, explaining_os_errors
from regraft.core.storage import read_json, read_small_file, require_folder
from regraft.graft.config.files import NAMING_FILES, flaws
from regraft.graft.manifest import MANIFEST, Manifest, read_manifest
from regraft.graft.sources import Name

_FIX = "Restore the file from a copy, or make the output again."

Files = Mapping[str, FileRecord]

log = logging.getLogger(__name__)


def verify_output(folder: Name, *, progress: Progress | None = None) -> Manifest:
    """Reads a graft or a residual back from the disk, not the page cache, and compares it with its manifest.

    Raises RegraftError, naming each file that differs.
    """
    path = Path(folder).expanduser()
    manifest = verify_unedited(path, progress)
    with explaining_os_errors(path):
        _raise_if_any([f"{path / name}: was edited." for name in edited_files(path, manifest)])
        check_as_served(path, manifest)
    return manifest


def check_as_served(folder: Path, manifest: Manifest) -> None:
    """Checks that a graft's config agrees with its tensors, means the same in transformers 4 and 5, and lacks no file.

    A flaw raises DamagedOutputError. It is only a warning if the manifest records it, if the user has edited a file, or
    if regraft's first release wrote the graft, since that release did not check these things.
    """
    if manifest.kind not in ("graft", "export"):
        return
    files = {name: read_small_file(folder / name) if name in NAMING_FILES else b"" for name in manifest.files}
    shapes = {name: tensor.shape for name, tensor in open_weights(folder).tensors.items()}
    is_strict = manifest.report.settings is not None and not edited_files(folder, manifest)
    for flaw in flaws(files, shapes):
        if flaw in manifest.report.warnings:
            log.warning("%s/%s", folder, flaw)
        elif is_strict:
            raise DamagedOutputError(f"{folder}/{flaw} Make the output again.")
        else:
            fix = "To mend that, graft it again: regraft merge ROOT --redo-final --set merge.skip_done=false"
            log.warning("%s/%s %s", folder, flaw, fix)


def verify_unedited(path: Path, progress: Progress | None = None) -> Manifest:
    """Raises unless the files of a graft or a residual match its manifest, and returns the manifest.

    Files without weights that the user has edited, such as a config, are not compared.
    """
    with explaining_os_errors(path):
        require_folder(path)
        manifest = read_manifest(path)
        edited = edited_files(path, manifest)
        check_files(path, {name: record for name, record in manifest.files.items() if name not in edited}, progress)
    return manifest


def check_files(folder: Path, files: Files, progress: Progress | None = None) -> None:
    """Raises DamagedOutputError unless every file has its recorded size and hash."""
    check_sizes(folder, files)
    changed = changed_files(folder, files, counting(sum(record.size for record in files.values()), progress))
    _raise_if_any([f"{folder / name}: its content does not match the hash in {MANIFEST}." for name in changed])


def check_sizes(folder: Path, files: Files) -> None:
    _raise_if_any(
        [
            f"{path}: has {path.stat().st_size:,} bytes, and {MANIFEST} says {files[name].size:,}."
            if (path := folder / name).is_file()
            else f"{path}: is missing."
            for name in wrong_sizes(folder, files)
        ]
    )


def wrong_sizes(folder: Path, files: Files) -> list[str]:
    """Returns the names of the files that are missing or do not have their recorded size."""
    return [name for name in files if not (path := folder / name).is_file() or path.stat().st_size != files[name].size]


def changed_files(folder: Path, files: Files, advance: Advance = lambda size: None) -> list[str]:
    """Returns the names of the files that are missing or do not have their recorded hash."""
    return [
        name for name in files if not (path := folder / name).is_file() or record_of_file(path, advance) != files[name]
    ]


def small_files(folder: Path, manifest: Manifest) -> Files:
    """Returns the manifest's size and hash for each file in `folder` that holds no weights, such as a config."""
    return {
        name: record
        for name, record in manifest.files.items()
        if not may_hold_weights(name) and (folder / name).is_file()
    }


def edited_files(folder: Path, manifest: Manifest) -> list[str]:
    """Returns the names of a graft's files without weights that a user has edited, as opposed to damaged ones.

    An edit changes a file's time or size, which a failing disk does not. An edited JSON file still parses, and a copy
    that was cut short does not.
    """
    written, small = (folder / MANIFEST).stat().st_mtime_ns, small_files(folder, manifest)
    touched = {
        name: record
        for name, record in small.items()
        if ((status := (folder / name).stat()).st_mtime_ns, status.st_size != record.size) > (written, False)
    }
    return [name for name in changed_files(folder, touched) if _parses(folder / name)]


def _parses(path: Path) -> bool:
    with suppress(InputError):
        return path.suffix != ".json" or read_json(path) is not None
    return False


def _raise_if_any(problems: list[str]) -> None:
    if problems:
        raise DamagedOutputError("\n".join(problems) + f" {_FIX}")

"""`regraft.verify_output`."""

from pathlib import Path

from regraft.errors import DamagedOutputError, explaining_os_errors
from regraft.graft.manifest import MANIFEST, Manifest, read_manifest
from regraft.graft.sources import Name
from regraft.storage import require_folder
from regraft.weights.blocks import Progress, counting, record_of_file

_FIX = "Restore the file from a copy, or make the output again."


def verify_output(folder: Name, *, progress: Progress | None = None) -> Manifest:
    """Read a graft or a residual back from the disk, not the page cache, and compare it with its manifest.

    Raises RegraftError, naming each file that differs.
    """
    path = Path(folder).expanduser()
    with explaining_os_errors(path):
        require_folder(path)
        manifest = read_manifest(path)
        check_sizes(path, manifest)
        advance = counting(manifest.size, progress)
        changed = []
        for name, record in manifest.files.items():
            if record_of_file(path / name, advance) != record:
                changed.append(f"{path / name}: its content does not match the hash in {MANIFEST}.")
        _raise_if_any(changed)
    return manifest


def check_sizes(folder: Path, manifest: Manifest) -> None:
    problems = []
    for name, record in manifest.files.items():
        path = folder / name
        if not path.is_file():
            problems.append(f"{path}: is missing.")
        elif (size := path.stat().st_size) != record.size:
            problems.append(f"{path}: has {size:,} bytes, and {MANIFEST} says {record.size:,}.")
    _raise_if_any(problems)


def _raise_if_any(problems: list[str]) -> None:
    if problems:
        raise DamagedOutputError("\n".join(problems) + f" {_FIX}")

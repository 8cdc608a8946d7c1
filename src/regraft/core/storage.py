"""Writes files and folders so that a crash leaves none half written, and takes locks that end with their process."""

import ctypes
import errno
import fcntl
import glob
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from regraft.core.errors import BusyError, InputError, LaterFormatError
from regraft.core.formatting import size_text

MAX_JSON_BYTES = 200_000_000

# A draft's name holds its host's, because only that host can tell whether the draft's writer is still running.
_DRAFT = f".{os.uname().nodename}.draft"
_libc = ctypes.CDLL(None, use_errno=True)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def require_folder(path: Path) -> None:
    if not path.is_dir():
        raise InputError(f"{path}: no such folder. Check the path.")


def user_cache(name: str) -> Path:
    """Returns a folder in the user's cache, which all runs on this machine share. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "regraft", name)


def read_small_file(path: Path) -> bytes:
    """Returns a file's bytes. Raises InputError for a file that is too large to be a config or a tokenizer."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path}: larger than the limit of {size_text(MAX_JSON_BYTES)}. Is it the right file?")
    return path.read_bytes()


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_small_file(path), path)


def parse_json(raw: bytes, path: object) -> dict[str, Any]:
    """Returns the JSON object in `raw`. Raises InputError, naming `path`, for anything else."""
    try:
        content = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). Mend it, or copy it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: holds no JSON object. Is it the right file?")
    return content


def refuse_later_format(path: object, version: object, known: int) -> None:
    """Raises LaterFormatError if a file's format `version` is later than the `known` one."""
    if isinstance(version, int) and version > known:
        raise LaterFormatError(f"{path}: has format {version}, and this regraft reads up to {known}. Upgrade it.")


def leaves_folder(name: str) -> bool:
    """True if a file name from a stored list of files, such as a manifest, points outside the folder it describes."""
    return name.startswith("/") or ".." in name.split("/")


def json_bytes(content: object) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def sync(path: Path) -> None:
    """Flushes a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder, and say so with EINVAL.
        if error.errno != errno.EINVAL or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def folders_of(top: Path, names: Iterable[str]) -> list[Path]:
    """Returns the folders that hold the files `names` under `top`, deepest first and `top` last."""
    return sorted({top, *(top / parent for name in names for parent in Path(name).parents)}, reverse=True)


def sync_folders(top: Path) -> None:
    for folder, _, _ in os.walk(top):
        sync(Path(folder))


def drop_from_cache(path: Path) -> None:
    """Evicts a file from the page cache, so that the next read comes from the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())  # Dirty pages cannot be evicted.
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_synced(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def copy_synced(content: Path | bytes, path: Path) -> None:
    """Writes bytes, or a copy of another file, to `path`, and flushes it to the disk."""
    if isinstance(content, bytes):
        write_synced(path, content)
    else:
        shutil.copyfile(content, path)
        sync(path)


def replace_file(path: Path, content: bytes) -> None:
    """Writes a file so that a reader sees either the old content or the new, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}{_DRAFT}")
    try:
        write_synced(draft, content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def remove_dead_drafts(folder: Path, *, below: bool = False) -> None:
    """Removes the temporary files that `replace_file` left in `folder` when its process was killed.

    A temporary file stays if the process that writes it is still running. With `below`, subfolders are searched too.
    """
    for draft in (folder.rglob if below else folder.glob)(".*" + glob.escape(_DRAFT)):
        writer = draft.name.removesuffix(_DRAFT).rpartition(".")[2]
        if writer.isdigit() and not Path("/proc", writer).exists():
            draft.unlink(missing_ok=True)


def unused_sibling(path: Path, suffix: str) -> Path:
    """Returns the first path of the form `PATH.SUFFIX-N` that does not exist."""
    names = (f"{path.name}.{suffix}-{number}" for number in itertools.count(1))
    return next(sibling for name in names if not os.path.lexists(sibling := path.with_name(name)))


UNKNOWN_SPACE = "the free space is unknown, since this volume reports its cluster's, and not your quota"
ASK_FOR_A_BUDGET = (
    "set retention.disk_budget to the volume's size, less what else it holds. That also turns clean-up on: once an "
    "older checkpoint is grafted, its files are deleted. `regraft ungraft` gives back its weights, not its optimizer."
)


def free_bytes(path: Path) -> int:
    """Returns the free space on the disk where `path` is, or would be created."""
    existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    return shutil.disk_usage(existing).free


def hides_its_quota(path: Path) -> bool:
    """True if `path` is on MooseFS, as RunPod's volumes are. MooseFS reports the free space of its whole cluster."""
    import psutil

    holding = [disk for disk in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(disk.mountpoint)]
    mount = max(reversed(holding), key=lambda disk: len(disk.mountpoint), default=None)
    return mount is not None and (mount.device.startswith("mfs#") or mount.fstype in ("fuse.mfs", "moosefs"))


def tree_bytes(path: Path) -> int:
    """Returns the size of a file, or of all files under a folder.

    It follows no symlink, and skips files that vanish.
    """
    with suppress(FileNotFoundError):
        if path.is_symlink() or not path.is_dir():
            return path.lstat().st_size
        return sum(map(tree_bytes, path.iterdir()))
    return 0


@contextmanager
def locked(path: Path, subject: object, *, wait: bool = False) -> Iterator[int]:
    """Locks the file `path` for the `with` block, and yields its descriptor.

    If another process holds the lock, this raises a BusyError that names `subject`, or with `wait` it waits. A child
    process that inherits the descriptor holds the lock too.
    """
    while True:
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise BusyError(f"{subject}: another regraft process is working on it. Wait for it to end.") from None
            # The last holder unlinks the file. A lock on a file that is no longer at `path` excludes nobody.
            if not _is_at(file.fileno(), path):
                continue
            try:
                yield file.fileno()
            finally:
                path.unlink(missing_ok=True)
            return


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def hidden_sibling(folder: Path, role: str) -> Path:
    """Returns the hidden path beside `folder` that regraft uses for one `role`, such as `lock` or `new`."""
    return folder.with_name(f".{folder.name}.regraft-{role}")


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Makes this process the only writer of `folder`, and first tidies up after any writer that was killed."""
    with locked(hidden_sibling(folder, "lock"), folder):
        _tidy(folder)
        yield


def has_staging_files(folder: Path) -> bool:
    """True if regraft's hidden lock or temporary folders lie beside `folder`: a process writes it, or was killed."""
    return any(os.path.lexists(hidden_sibling(folder, role)) for role in ("lock", "new", "old", "undo"))


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a hidden, empty folder to write into, which replaces `folder` if the `with` block succeeds.

    The caller must sync the files that it writes, and must hold the lock that `owning(folder)` takes.
    """
    new = hidden_sibling(folder, "new")
    new.mkdir()
    try:
        yield new
        sync_folders(new)
        if not folder.exists():
            new.rename(folder)
        elif not _exchange(new, folder):
            folder.rename(hidden_sibling(folder, "old"))
            new.rename(folder)
        sync(folder.parent)
    finally:
        _tidy(folder)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step. Returns False where the system cannot, as on NFS."""
    if not hasattr(_libc, "renameat2"):
        return False
    return bool(_libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)


def _tidy(folder: Path) -> None:
    """Cleans up after a process that was replacing `folder`, even if that process was killed.

    If the old `folder` was renamed aside and nothing took its place, it is put back. The hidden temporary folders
    beside `folder` are then deleted.
    """
    old, new = hidden_sibling(folder, "old"), hidden_sibling(folder, "new")
    if old.exists() and not folder.exists():
        old.rename(folder)
    for stale in (old, new, hidden_sibling(folder, "undo")):
        if stale.exists():
            shutil.rmtree(stale)

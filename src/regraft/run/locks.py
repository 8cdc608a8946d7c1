"""The locks under ROOT/.regraft/locks. A lock is released when the process that holds it ends, however it ends."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from regraft.core.errors import BusyError
from regraft.core.storage import locked
from regraft.run.marks import MARKS_FOLDER

WATCH_LOCK = "watch-"  # Each merge that is at work on ROOT holds a lock whose name starts with this.


def trainer_lock(node: int = 0) -> str:
    return f"trainer-{node}"


@contextmanager
def lock_in(root: Path, name: str, subject: object, *, wait: bool = False) -> Iterator[int]:
    """Holds the lock `name` under ROOT, which is for one model or for a role such as the trainer.

    `subject` is what the error names if another process holds the lock.
    """
    for folder in (".regraft", ".regraft/locks", MARKS_FOLDER):  # A full disk may have no room for a folder later.
        (root / folder).mkdir(exist_ok=True)
    with locked(root / ".regraft" / "locks" / name, subject, wait=wait) as descriptor:
        yield descriptor


def is_held(root: Path, name: str) -> bool:
    """True if some process holds the lock of this name."""
    try:
        with suppress(OSError), lock_in(root, name, name):  # Whoever needs the lock reports an OSError.
            pass
    except BusyError:
        return True
    return False


def held_locks(root: Path, prefix: str = "") -> Iterator[str]:
    """Yields the names of the locks that are held, among those that start with `prefix`."""
    for path in sorted(root.glob(f".regraft/locks/{prefix}*")):
        try:
            with locked(path, path):
                pass
        except BusyError:
            yield path.name

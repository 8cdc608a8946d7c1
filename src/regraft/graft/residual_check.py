"""Checks a stored residual against its own manifest, once on each machine for each version of its files.

Nothing else can show that a residual is damaged: with no instruct model, the quality gate's reference model is
built from the same residual.
"""

import os
from contextlib import suppress
from pathlib import Path

from regraft.checkpoints.layouts.model_files import weight_files
from regraft.checkpoints.weights.blocks import record_of_file
from regraft.core.errors import InputError
from regraft.core.formatting import few
from regraft.core.keys import key_of
from regraft.core.storage import user_cache
from regraft.graft.manifest import MANIFEST, read_manifest

_QUICKLY_READ_BYTES = 20_000_000  # A smaller residual is simply checked every time.


def check_residual(folder: Path) -> None:
    """Raises InputError if a residual that `regraft extract` wrote no longer matches its manifest."""
    if not (folder / MANIFEST).is_file():
        return
    statuses = {name: path.stat() for name in weight_files(folder) if (path := folder / name).is_file()}
    # The key uses ctime, which also changes after an edit that keeps a file's size and mtime.
    key = key_of([str(folder), {name: [status.st_size, status.st_ctime_ns] for name, status in statuses.items()}])
    if os.path.exists(checked := user_cache("checked-residuals") / key):
        return
    manifest = read_manifest(folder)
    changed = [name for name in statuses if manifest.files.get(name) != record_of_file(folder / name)]
    if changed and manifest.kind == "residual":
        raise InputError(
            f"{folder}: {few(changed)} does not match {MANIFEST}, so the residual is damaged. Copy it again, or make "
            f"it again with `regraft extract`. If you changed it on purpose, delete its {MANIFEST}."
        )
    if sum(status.st_size for status in statuses.values()) > _QUICKLY_READ_BYTES:
        with suppress(OSError):  # If the mark cannot be written, the residual is just checked again next time.
            checked.parent.mkdir(parents=True, exist_ok=True)
            checked.touch()

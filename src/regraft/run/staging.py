"""Removes the half-written temporary files and folders that a killed regraft process has left under ROOT."""

import logging
from contextlib import suppress
from pathlib import Path

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.checkpoints.layouts.places import variants_of
from regraft.core.errors import BusyError, RegraftError
from regraft.core.storage import has_staging_files, owning, remove_dead_drafts
from regraft.graft.manifest import read_manifest
from regraft.graft.undo.inputs import remove_interrupted_copying
from regraft.graft.undo.record import discard, record_folder, records_of, superseded
from regraft.run.locks import lock_in

log = logging.getLogger(__name__)


def remove_stale_staging_files(root: Path) -> None:
    remove_dead_drafts(root)
    remove_dead_drafts(root / ".regraft", below=True)
    remove_interrupted_copying(root)
    for checkpoint in find_checkpoints(root):
        graft = checkpoint.graft
        if has_staging_files(variants_of(graft)):
            with suppress(BusyError), owning(variants_of(graft)):
                log.info("%s: removed the drafts of its variants that an interrupted run left", checkpoint.name)
        if has_staging_files(graft) or _superseded(graft):
            with suppress(BusyError, FileNotFoundError), lock_in(root, checkpoint.name, checkpoint.name), owning(graft):
                for record in _superseded(graft):
                    discard(record)
                log.info("%s: removed what an interrupted run left", checkpoint.name)


def _superseded(graft: Path) -> list[Path]:
    """Returns the undo records of earlier grafts that an interrupted `--redo-final` has left beside `graft`."""
    with suppress(RegraftError, KeyError, OSError):
        if len(records := records_of(graft)) > 1:
            manifest = read_manifest(graft)
            return superseded(graft, manifest) if record_folder(graft, manifest) in records else []
    return []

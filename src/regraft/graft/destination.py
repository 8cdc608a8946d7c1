"""Checks that writing a graft or a residual to a folder destroys nothing of value, and that the disk has room."""

import logging
import os
from collections.abc import Collection
from pathlib import Path

from regraft.checkpoints.layouts.model_files import GRAFT_FOLDER
from regraft.checkpoints.layouts.places import checkpoint_of
from regraft.checkpoints.layouts.registry import fingerprint
from regraft.core.errors import TransientError, UsageError
from regraft.core.formatting import few, size_text
from regraft.core.storage import copy_synced, free_bytes, sync, sync_folders, unused_sibling
from regraft.graft.manifest import MANIFEST, InputRecord, Manifest, read_manifest
from regraft.graft.sources import Source
from regraft.graft.undo.cleaned import is_intact
from regraft.graft.undo.record import record_folder, records_of
from regraft.graft.verify import changed_files, edited_files, small_files

log = logging.getLogger(__name__)


def refuse_overlap(out: Path, sources: dict[str, Source]) -> None:
    """Raises UsageError if writing to the folder `out` would replace one of the models that are being read."""
    for role, source in sources.items():
        held = (path for path in (source.folder, *source.folder.glob("*")) if path.resolve().is_relative_to(out))
        # The output itself may be a folder inside its checkpoint.
        if any(path == source.folder or path.is_file() for path in held):
            raise UsageError(
                f"{out}: holds the {role}, {source.folder}, which is an input. "
                "Writing the output there would replace that input. Choose another --out."
            )


def refuse_unless_replaceable(out: Path, inputs: Collection[InputRecord]) -> None:
    """Raises UsageError unless `out` is absent, empty, or an output of regraft's that could be made again.

    `inputs` are the inputs of the output that is about to replace it.
    """
    if not os.path.lexists(out):
        return
    if not out.is_dir():
        raise UsageError(f"{out}: is a file. Choose another --out.")
    if os.path.ismount(out):
        raise UsageError(
            f"{out}: is a mount point, which regraft cannot replace by renaming a finished folder. "
            "Choose a folder inside it as --out."
        )
    manifest = read_manifest(out) if (out / MANIFEST).exists() else None
    if strangers := foreign_files(out, manifest):
        raise UsageError(
            f"{out}: holds files that regraft did not write ({few(strangers)}). Move them, or choose another --out."
        )
    if manifest and (gone := _lost_checkpoint(out, manifest, inputs)):
        raise UsageError(
            f"{out}: its checkpoint, {gone.location}, is gone, so this may be the only "
            "copy of that training, and is never replaced. Choose another --out, or use `regraft merge --redo-final`."
        )


def foreign_files(out: Path, manifest: Manifest | None) -> list[str]:
    """Returns the files in `out` that regraft did not write."""
    ours = {MANIFEST, *manifest.files} if manifest else set()
    found = (str(path.relative_to(out)) for path in out.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(name for name in found if name not in ours)


def _lost_checkpoint(out: Path, manifest: Manifest, inputs: Collection[InputRecord]) -> InputRecord | None:
    """Returns a checkpoint that the graft in `out` was made from and whose weights are gone, or else None."""
    local = [record for record in manifest.checkpoints if os.path.isabs(record.location)]
    # A run's folder may have moved since, and its grafts with it.
    if local and (records_of(out) or (out.name == GRAFT_FOLDER and out.parent.name == Path(local[0].location).name)):
        own, place = local.pop(0), checkpoint_of(out)
        is_of_an_earlier_save = own.fingerprint != fingerprint(place)
        if not is_intact(place, out) or (is_of_an_earlier_save and record_folder(out, manifest).is_dir()):
            return own
    # A cleaned-up checkpoint that is among today's inputs can still be read, so it does not count as lost.
    return next((record for record in local if record not in inputs and not is_intact(Path(record.location))), None)


def keep_edits_aside(out: Path) -> None:
    """Copies each small file of `out` that has changed since regraft wrote it to a folder beside `out`.

    Call it before `out` is replaced.
    """
    if not (out / MANIFEST).is_file():
        return
    manifest = read_manifest(out)
    if changed := changed_files(out, small_files(out, manifest)):
        aside = unused_sibling(out, "edited")
        for name in changed:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            copy_synced(out / name, aside / name)
        sync_folders(aside)
        sync(out.parent)
        cause = "edited" if changed == edited_files(out, manifest) else "edited or damaged"
        log.warning("%s: %s was %s, and is kept in %s", out, few(changed, 10), cause, aside)


def refuse_unless_room(out: Path, size: int) -> None:
    """Raises TransientError if the disk of `out` has fewer than `size` bytes free."""
    free = free_bytes(out.parent)
    if free < size:
        raise TransientError(
            f"{out}: needs {size_text(size)}, and its disk has {size_text(free)} free. "
            "Free some space, or write it to another disk."
        )

"""Checks a stored residual against its own manifest, once for each run and each version of its files.

Nothing else can show that a residual is damaged: with no instruct model, the gate's reference is built from it too.
"""

from pathlib import Path

from regraft.errors import InputError
from regraft.formatting import few
from regraft.graft.manifest import MANIFEST, read_manifest
from regraft.graft.options import kind_of
from regraft.graft.sources import ResidualSource
from regraft.graft.verify import changed_files
from regraft.keys import key_of
from regraft.layouts.model_files import may_hold_weights
from regraft.rundir.markers import RUN, Markers


def check_residuals(root: Path, residual_source: ResidualSource) -> None:
    """Raises if a residual that `regraft extract` wrote no longer has the values that it wrote."""
    markers = Markers(root, RUN)
    for role, source in residual_source.by_role().items():
        if kind_of(role) != "residual" or not (source.folder / MANIFEST).is_file():
            continue
        files = {name: each for name, each in read_manifest(source.folder).files.items() if may_hold_weights(name)}
        # The time of the last change covers an edit that has kept a file's size and its time of writing.
        changes = [path.stat().st_ctime_ns for name in files if (path := source.folder / name).exists()]
        if (key := key_of([source.record().pinned, changes])) in markers.keys(RUN, "read-back"):
            continue
        if changed := changed_files(source.folder, files):
            raise InputError(
                f"{source.location}: {few(changed)} does not match {MANIFEST}, so the residual is damaged. "
                "Copy it again, or make it again with `regraft extract`."
            )
        markers.mark(RUN, "read-back", key)

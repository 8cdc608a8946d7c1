"""graft, ungraft, extract and verify: one output each, without Prefect."""

from argparse import Namespace
from pathlib import Path

import regraft
from regraft.cli.parser import GRAFT_OPTIONS, MODEL_OPTIONS, given
from regraft.cli.terminal import progress_bar
from regraft.formatting import counted, size_text


def graft(arguments: Namespace) -> None:
    options = given(arguments, *MODEL_OPTIONS, *GRAFT_OPTIONS)
    with progress_bar("grafting") as progress:
        manifest = regraft.graft_checkpoint(arguments.checkpoints, arguments.out, progress=progress, **options)
    print(f"{arguments.out}: {manifest.kind}ed, {size_text(manifest.size)}")


def ungraft(arguments: Namespace) -> None:
    from regraft.graft.options import GraftOptions
    from regraft.graft.run import further_residual
    from regraft.graft.undo.ungraft import ungraft

    folder, out = Path(arguments.checkpoint).expanduser(), Path(arguments.out).expanduser()
    record = Path(arguments.record).expanduser() if arguments.record else None
    further = GraftOptions(plus=tuple(map(further_residual, arguments.plus or ()))).plus_by_role
    inputs = given(arguments, *MODEL_OPTIONS) | {role: each.location for role, each in further.items()}
    with progress_bar("ungrafting") as progress:
        manifest = ungraft(folder, out, inputs, record, arguments.approximate, progress)
    print(
        f"{arguments.out}: {'approximate ' if arguments.approximate else ''}weights written, {size_text(manifest.size)}"
    )


def extract(arguments: Namespace) -> None:
    options = given(arguments, "base", "instruct", "out", "dtype", "allow_unrelated", "device")
    with progress_bar("extracting") as progress:
        manifest = regraft.extract_residual(progress=progress, **options)
    print(f"{arguments.out}: residual stored, {size_text(manifest.size)}")


def verify(arguments: Namespace) -> None:
    from regraft.graft.manifest import Manifest
    from regraft.graft.undo.record import RECORD
    from regraft.rundir.exports import EXPORT_MANIFEST, ExportManifest

    if ((folder := Path(arguments.folder).expanduser().absolute()) / RECORD).is_file():
        from regraft.graft.undo.recording import verify_record

        print(f"{arguments.folder}: verified; with {verify_record(folder)}, it rebuilds the checkpoint's weights")
        return
    manifest: Manifest | ExportManifest
    if "://" in arguments.folder:
        from regraft.publish.grafts import verify_published

        manifest = verify_published(arguments.folder)
    elif folder.is_file() or (folder / EXPORT_MANIFEST).is_file():
        from regraft.export.writing import verify_export

        manifest = verify_export(folder)
    else:
        with progress_bar("verifying") as progress:
            manifest = regraft.verify_output(arguments.folder, progress=progress)
    print(f"{arguments.folder}: verified, {counted(len(manifest.files), 'file')}, {size_text(manifest.size)}")

"""`regraft verify`: checks a folder or file that regraft wrote against its manifest."""

from argparse import Namespace
from pathlib import Path

import regraft
from regraft.cli.common.terminal import progress_bar
from regraft.core.formatting import counted, size_text


def verify(arguments: Namespace) -> None:
    from regraft.graft.manifest import Manifest
    from regraft.graft.undo.record import RECORD
    from regraft.run.variants import VARIANTS_MANIFEST, VariantsManifest

    if ((folder := Path(arguments.folder).expanduser().absolute()) / RECORD).is_file():
        from regraft.graft.undo.recording import verify_record

        print(f"{arguments.folder}: verified; with {verify_record(folder)}, it rebuilds the checkpoint's weights")
        return
    manifest: Manifest | VariantsManifest
    if "://" in arguments.folder:
        from regraft.stages.publish.sending import verify_published

        manifest = verify_published(arguments.folder)
    elif folder.is_file() or (folder / VARIANTS_MANIFEST).is_file():
        from regraft.run.variants import verify_variants

        manifest = verify_variants(folder)
    else:
        with progress_bar("verifying") as progress:
            manifest = regraft.verify_output(arguments.folder, progress=progress)
    print(f"{arguments.folder}: verified, {counted(len(manifest.files), 'file')}, {size_text(manifest.size)}")

"""graft, extract and verify: one output each, without Prefect."""

from argparse import Namespace

import regraft
from regraft.cli.parser import GRAFT_OPTIONS, MODEL_OPTIONS, given
from regraft.cli.terminal import progress_bar
from regraft.wording import counted, size_text


def graft(arguments: Namespace) -> None:
    options = given(arguments, *MODEL_OPTIONS, *GRAFT_OPTIONS)
    with progress_bar("grafting") as progress:
        manifest = regraft.graft_checkpoint(arguments.checkpoint, arguments.out, progress=progress, **options)
    print(f"{arguments.out}: {manifest.kind}ed, {size_text(manifest.size)}")


def extract(arguments: Namespace) -> None:
    options = given(arguments, "base", "instruct", "out", "dtype", "allow_unrelated", "device")
    with progress_bar("extracting") as progress:
        manifest = regraft.extract_residual(progress=progress, **options)
    print(f"{arguments.out}: residual stored, {size_text(manifest.size)}")


def verify(arguments: Namespace) -> None:
    if "://" in arguments.folder:
        from regraft.publish.grafts import verify_published

        manifest = verify_published(arguments.folder)
    else:
        with progress_bar("verifying") as progress:
            manifest = regraft.verify_output(arguments.folder, progress=progress)
    print(f"{arguments.folder}: verified, {counted(len(manifest.files), 'file')}, {size_text(manifest.size)}")

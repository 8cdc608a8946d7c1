"""`regraft graft`: grafts one checkpoint, or the mean of several, without Prefect."""

from argparse import Namespace

import regraft
from regraft.cli.common.terminal import progress_bar
from regraft.cli.parser import GRAFT_OPTIONS, MODEL_OPTIONS, given
from regraft.core.formatting import size_text


def graft(arguments: Namespace) -> None:
    options = given(arguments, *MODEL_OPTIONS, *GRAFT_OPTIONS)
    with progress_bar("grafting") as progress:
        manifest = regraft.graft_checkpoint(arguments.checkpoints, arguments.out, progress=progress, **options)
    print(f"{arguments.out}: {manifest.kind}ed, {size_text(manifest.size)}")

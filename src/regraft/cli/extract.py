"""`regraft extract`: stores the residual of a pair of models."""

from argparse import Namespace

import regraft
from regraft.cli.common.terminal import progress_bar
from regraft.cli.parser import given
from regraft.core.formatting import size_text


def extract(arguments: Namespace) -> None:
    options = given(arguments, "base", "instruct", "out", "dtype", "allow_unrelated", "device")
    with progress_bar("extracting") as progress:
        manifest = regraft.extract_residual(progress=progress, **options)
    print(f"{arguments.out}: residual stored, {size_text(manifest.size)}")

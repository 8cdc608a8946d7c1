"""`regraft ungraft`: writes the weights of a cleaned-up checkpoint again."""

from argparse import Namespace
from pathlib import Path

from regraft.cli.common.terminal import progress_bar
from regraft.cli.parser import MODEL_OPTIONS, given
from regraft.core.formatting import size_text


def ungraft(arguments: Namespace) -> None:
    from regraft.graft.options import GraftOptions
    from regraft.graft.run import further_residual
    from regraft.graft.undo.ungraft import ungraft

    folder, out = Path(arguments.checkpoint).expanduser(), Path(arguments.out).expanduser()
    record = Path(arguments.record).expanduser() if arguments.record else None
    further = GraftOptions(plus=tuple(map(further_residual, arguments.plus or ()))).plus_by_role
    inputs = given(arguments, *MODEL_OPTIONS) | {role: plus.location for role, plus in further.items()}
    with progress_bar("ungrafting") as progress:
        manifest = ungraft(folder, out, inputs, record, arguments.approximate, progress)
    print(
        f"{arguments.out}: {'approximate ' if arguments.approximate else ''}weights written, {size_text(manifest.size)}"
    )

"""`regraft report`: writes a run's report.html again."""

from argparse import Namespace
from typing import TYPE_CHECKING

from regraft.cli.common.layers import named_run
from regraft.core.errors import InputError
from regraft.run.tuned import scan_models
from regraft.stages.evaluate.overview import overview_of

if TYPE_CHECKING:
    pass


def report(arguments: Namespace) -> None:
    from regraft.stages.evaluate.plots import plots
    from regraft.stages.evaluate.report import write_report

    root = named_run(arguments.root, []).resolve()
    overview = overview_of(root, scan_models(root, None))
    if not overview.models:
        raise InputError(f"{root}: holds no checkpoint, such as checkpoint-100. Check the path.")
    print(write_report(overview, plots(overview)))

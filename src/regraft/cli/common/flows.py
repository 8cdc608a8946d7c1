"""Runs a Prefect flow for a command, and then prints its summary and where the resulting model is."""

import os
import signal
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from regraft.cli.common.terminal import explain, say
from regraft.core.errors import RegraftError
from regraft.flows.config import entered
from regraft.run.tuned import scan_models
from regraft.tasks.scheduler.summary import next_steps


def run_flow(name: str, folder: Path, arguments: Namespace, **parameters: Any) -> None:
    from regraft.tasks import embedded

    def tell(summary: str) -> None:
        say(summary)
        with suppress(RegraftError, OSError):
            for line in next_steps(scan_models(entered(folder, []), None)):
                say(line)

    def leave(outcome: str | BaseException) -> NoReturn:
        if isinstance(outcome, str):
            tell(outcome)
        model = 0 if isinstance(outcome, str) else explain(outcome)
        with suppress(OSError):
            sys.stderr.flush()
        os._exit(model)

    verbose = bool(arguments.verbose or os.environ.get("PREFECT_LOGGING_LEVEL"))
    tell(embedded.run_flow(name, leave, verbose, **parameters))


def outlive_the_terminal() -> None:
    """Keeps running when the terminal closes. It sets a handler and not SIG_IGN, which the trainer would inherit."""
    signal.signal(signal.SIGHUP, lambda *_: None)

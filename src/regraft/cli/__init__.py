"""The `regraft` command. Parsing imports nothing heavy; each command's module is loaded when it runs."""

import gc
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from regraft.cli.parser import parse
from regraft.cli.terminal import explain, show_logs
from regraft.errors import STOPPED, RegraftError, StoppedError, explaining_os_errors


def main(argv: Sequence[str] | None = None) -> int:
    show_logs()
    arguments = parse(argv)
    # So that a plain `kill` tidies up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    module, _, function = arguments.handler.partition(":")
    try:
        with explaining_os_errors(f"regraft {arguments.command}"):
            getattr(import_module(f"regraft.cli.{module}"), function)(arguments)
    except RegraftError as error:
        return explain(error)
    except KeyboardInterrupt:
        return explain(StoppedError(STOPPED))
    return 0


def run() -> None:
    """The command's entry point. Collecting garbage less often shortens the imports, and the exit."""
    gc.set_threshold(50_000)
    status = main()
    gc.freeze()
    sys.exit(status)

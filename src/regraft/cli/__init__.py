"""The `regraft` command. Parsing imports nothing heavy; each command's module is loaded when it runs."""

import gc
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from regraft.cli.common.terminal import explain, show_logs
from regraft.cli.parser import parse
from regraft.core.errors import STOPPED, RegraftError, StoppedError, explaining_os_errors


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    show_logs()
    arguments = parse(argv)
    # SIGTERM raises KeyboardInterrupt, so that a plain `kill` tidies up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with explaining_os_errors(f"regraft {arguments.command}"):
            getattr(import_module(f"regraft.cli.{arguments.command}"), arguments.command)(arguments)
    except RegraftError as error:
        return explain(error)
    except KeyboardInterrupt:
        return explain(StoppedError(STOPPED))
    return 0


def entry_point() -> None:
    """Runs the command and exits.

    Garbage is collected less often than usual, which shortens the imports and the exit.
    """
    gc.set_threshold(50_000)
    status = main()
    gc.freeze()
    sys.exit(status)

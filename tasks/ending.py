"""Ends a flow run in an orderly state, and tells the command that started it before Prefect has recorded the end."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, Protocol, cast

from prefect.exceptions import TerminationSignal
from prefect.runtime import deployment
from prefect.states import Cancelled

from regraft.core.errors import STOPPED, StoppedError

Parameters = ParamSpec("Parameters")


class Terminal(Protocol):
    def started(self, url: str | None) -> None: ...

    def ended(self, outcome: str | BaseException) -> None: ...


watching_terminal: ContextVar[Terminal | None] = ContextVar("watching_terminal", default=None)


def orderly(body: Callable[Parameters, str]) -> Callable[Parameters, str]:
    """Makes Ctrl-C or SIGTERM leave a flow run Cancelled. Prefect by itself would call that a crash."""

    @wraps(body)
    def run(*arguments: Parameters.args, **options: Parameters.kwargs) -> str:
        outcome: str | BaseException = StoppedError(STOPPED)
        try:
            outcome = body(*arguments, **options)
            return outcome
        except (KeyboardInterrupt, TerminationSignal) as signal:
            if isinstance(signal, TerminationSignal) and deployment.id:  # The worker knows what it meant by it.
                raise
            return cast(str, Cancelled(message=STOPPED))
        except Exception as error:
            outcome = error
            raise
        finally:
            _tell_terminal(outcome)

    return run


def _tell_terminal(outcome: str | BaseException) -> None:
    """Tells the command how the flow ended.

    It is a function of its own because the flow's function is pickled for Ray.
    """
    if terminal := watching_terminal.get():
        terminal.ended(outcome)

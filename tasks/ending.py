"""How a flow run ends: in an orderly state, and known to the command that started it before Prefect has recorded it."""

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
    """Ctrl-C or SIGTERM leaves the run Cancelled, where Prefect would call it a crash."""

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
    """Apart from the flow's function, which is pickled for Ray with all that it names."""
    if terminal := watching_terminal.get():
        terminal.ended(outcome)

"""Shows replies as they come: in columns on a terminal, and else one after another."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey them.

Show = Callable[[int, str], None]  # Given a model's place, and more of its reply.


@contextmanager
def showing(names: Sequence[str]) -> Iterator[Show]:
    console, names = Console(), [_as_text(name) for name in names]
    with _in_columns(names, console) if len(names) > 1 and console.is_terminal else _in_turn(names) as show:
        yield lambda place, text: show(place, _as_text(text))


@contextmanager
def _in_columns(names: Sequence[str], console: Console) -> Iterator[Show]:
    table, replies = Table(box=box.SIMPLE_HEAD, expand=True), [Text() for _ in names]
    for name in names:
        table.add_column(Text(name), ratio=1, overflow="fold")
    table.add_row(*replies)
    with Live(table, console=console, auto_refresh=False) as live:

        def show(place: int, text: str) -> None:
            replies[place].append(text)
            live.refresh()

        yield show


@contextmanager
def _in_turn(names: Sequence[str]) -> Iterator[Show]:
    """A lone model's reply stands alone, for a pipe."""
    speaking: int | None = None

    def show(place: int, text: str) -> None:
        nonlocal speaking
        if place != speaking and len(names) > 1:
            print(f"{names[place]}:" if speaking is None else f"\n\n{names[place]}:")
        speaking = place
        print(text, end="", flush=True)

    try:
        yield show
    finally:
        if speaking is not None:
            print(flush=True)


def _as_text(text: str) -> str:
    return _CONTROLS.sub("\ufffd", text.replace("\r\n", "\n"))

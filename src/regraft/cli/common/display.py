"""Shows replies as they are written: in columns on a terminal, and otherwise one after another."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # Control characters, which a terminal would obey.

Show = Callable[[int, str], None]  # Takes a model's position in the list, and the next piece of its reply.


@contextmanager
def showing(names: Sequence[str]) -> Iterator[Show]:
    """Yields the function that shows the named models' replies."""
    console, names = Console(), [as_text(name) for name in names]
    with _in_columns(names, console) if len(names) > 1 and console.is_terminal else _in_turn(names) as show:
        yield lambda place, text: show(place, as_text(text))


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
    """Prints the replies one after another. A single model's reply has no heading, so that it can be piped."""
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


def as_text(text: str) -> str:
    """Returns a text without the characters that a terminal would obey."""
    return _CONTROLS.sub("\ufffd", text.replace("\r\n", "\n"))

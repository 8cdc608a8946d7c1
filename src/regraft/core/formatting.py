"""Formats sizes, shapes and lists for messages."""

from collections.abc import Iterable, Sequence


def size_text(size: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size:.0f} B"


def shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "a scalar"


def few(items: Iterable[str], shown: int = 3) -> str:
    """Returns the first few items joined by commas, and how many more there are."""
    listed = list(items)
    rest = f" and {len(listed) - shown} more" if len(listed) > shown else ""
    return ", ".join(listed[:shown]) + rest


def counted(number: int, noun: str, plural: str = "") -> str:
    """Returns a number with its noun, such as `1 file` or `1,200 files`."""
    return f"{number:,} {noun if number == 1 else plural or f'{noun}s'}"


def duration_text(seconds: float) -> str:
    """Returns a length of time in the one unit that suits it, such as `40 s`, `12 min` or `3.5 h`."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def time_left(seconds: float, done: float, to_do: float) -> str:
    """Returns the end of a progress line, such as `, about 12 min left`, if `done` took that many seconds.

    It is empty while too little is done to tell.
    """
    can_tell = done > 0.05 * (done + to_do) or (done > 0 and seconds > 120)
    return f", about {duration_text(seconds * to_do / done)} left" if can_tell else ""

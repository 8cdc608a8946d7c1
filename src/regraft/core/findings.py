"""The result type of the checks that run before training."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    """The result of one check that runs before training, with advice on how to fix any problem that it found."""

    level: Level
    check: str
    message: str
    fix: str = ""  # Empty if there is nothing to fix, or if the message ends with the fix.

    def __str__(self) -> str:
        return f"{self.check}: {self.message}" + (f" Fix: {self.fix}" if self.fix else "")

"""One result of a check before training."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    level: Level
    check: str
    message: str
    fix: str = ""  # Empty if there is nothing to do, or the message ends with it.

    def __str__(self) -> str:
        return f"{self.check}: {self.message}" + (f" Fix: {self.fix}" if self.fix else "")

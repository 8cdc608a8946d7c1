"""How to graft. Plain dataclasses, so that `regraft graft` starts without pydantic."""

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from regraft.errors import UsageError
from regraft.weights.dtypes import save_dtype_name

Side = Literal["checkpoint", "instruct"]


def _check_scale(scale: object) -> None:
    if isinstance(scale, bool) or not isinstance(scale, int | float) or not math.isfinite(scale):
        raise UsageError(
            f"the scale must be a finite number, such as 0.8, not {scale!r}"
            + ". Only a merge or a run can search" * (scale == "auto")
        )


@dataclass(frozen=True)
class Rule:
    """For tensors whose name fits the glob `match`: keep one side's values, or use another scale."""

    match: str
    keep: Side | None = None
    scale: float | None = None

    def __post_init__(self) -> None:
        if (self.keep is None) == (self.scale is None) or self.keep not in (None, "checkpoint", "instruct"):
            raise UsageError(f"the rule for {self.match!r} needs either `keep` (checkpoint or instruct) or `scale`")
        if self.scale is not None:
            _check_scale(self.scale)


@dataclass(frozen=True)
class GraftOptions:
    """Everything besides the inputs that decides the output. The manifest records it."""

    scale: float = 1.0
    save_dtype: str = "bf16"
    rules: tuple[Rule, ...] = ()
    allow_partial: bool = False
    allow_unrelated: bool = False
    rope: Side = "checkpoint"
    special_token_rows: Literal["graft", "instruct"] = "graft"
    search: str | None = None  # If `scale` is, or is to be, found by a search: that search's settings.

    def __post_init__(self) -> None:
        _check_scale(self.scale)
        object.__setattr__(self, "save_dtype", save_dtype_name(self.save_dtype))
        if self.rope not in ("checkpoint", "instruct"):
            raise UsageError(f"rope must be checkpoint or instruct, not {self.rope!r}")
        if self.special_token_rows not in ("graft", "instruct"):
            raise UsageError(f"special_token_rows must be graft or instruct, not {self.special_token_rows!r}")

    @property
    def takes_instruct_values(self) -> bool:
        return self.special_token_rows == "instruct" or any(rule.keep == "instruct" for rule in self.rules)

    def rule_for(self, name: str) -> Rule | None:
        """The first rule that fits."""
        for rule in self.rules:
            if fnmatchcase(name, rule.match):
                return rule
        return None

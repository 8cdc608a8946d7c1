"""How to graft. Plain dataclasses, so that `regraft graft` starts without pydantic."""

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from regraft.checkpoints.weights.dtypes import save_dtype_name
from regraft.core.errors import UsageError

Side = Literal["checkpoint", "instruct"]
MOST_BLENDED = 100  # Checkpoints, and further residuals. Each is open all the while, and an argument of the kernel.


def checkpoint_roles(count: int) -> list[str]:
    return ["checkpoint", *(f"checkpoint-{number}" for number in range(2, count + 1))]


def kind_of(role: str) -> str:
    """checkpoint, base, instruct or residual, or for a further residual `model` or `residual`."""
    return role.removeprefix("plus-").partition("-")[0]


def flag_of(role: str) -> str:
    return "--" + role.rstrip("-0123456789")


def _check_scale(scale: object, name: str = "scale") -> None:
    if isinstance(scale, bool) or not isinstance(scale, int | float) or not math.isfinite(scale):
        advice = ". Only a merge or a run can search" if (name, scale) == ("scale", "auto") else ""
        raise UsageError(f"the {name} must be a finite number, such as 0.8, not {scale!r}{advice}")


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
class Plus:
    """A further residual: a stored one, or a `model` minus the base."""

    kind: Literal["model", "residual"]
    location: str  # An absolute path or a hub id.
    scale: float = 1.0

    def __post_init__(self) -> None:
        _check_scale(self.scale, f"scale of {self.location}")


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
    domain_scale: float = 1.0
    plus: tuple[Plus, ...] = ()

    def __post_init__(self) -> None:
        _check_scale(self.scale)
        _check_scale(self.domain_scale, "domain scale")
        if len(self.plus) > MOST_BLENDED:
            raise UsageError(f"{len(self.plus)} further residuals are more than the limit of {MOST_BLENDED}")
        object.__setattr__(self, "save_dtype", save_dtype_name(self.save_dtype))
        if self.rope not in ("checkpoint", "instruct"):
            raise UsageError(f"rope must be checkpoint or instruct, not {self.rope!r}")
        if self.special_token_rows not in ("graft", "instruct"):
            raise UsageError(f"special_token_rows must be graft or instruct, not {self.special_token_rows!r}")

    @property
    def takes_instruct_values(self) -> bool:
        return self.special_token_rows == "instruct" or any(rule.keep == "instruct" for rule in self.rules)

    @property
    def is_blend(self) -> bool:
        return self.domain_scale != 1 or bool(self.plus)

    @property
    def needs_base_values(self) -> bool:
        """Even beside a stored residual."""
        return self.domain_scale != 1 or any(each.kind == "model" for each in self.plus)

    @property
    def plus_by_role(self) -> dict[str, Plus]:
        return {f"plus-{each.kind}-{number}": each for number, each in enumerate(self.plus, 1)}

    def rule_for(self, name: str) -> Rule | None:
        """The first rule that fits."""
        for rule in self.rules:
            if fnmatchcase(name, rule.match):
                return rule
        return None

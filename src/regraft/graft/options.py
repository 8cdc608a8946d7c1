"""The graft's options, declared once with their defaults, limits and help texts.

The flags, the `graft` section of a config and `graft_checkpoint` all take these from here. They are plain dataclasses,
so that the command line is parsed and `regraft graft` runs without importing pydantic.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from regraft.checkpoints.weights.dtypes import save_dtype_name
from regraft.core.errors import UsageError

Side = Literal["checkpoint", "instruct"]
SpecialTokenRows = Literal["graft", "instruct"]
Value = TypeVar("Value")
# The limit on checkpoints, and on further residuals. Each one stays open, and is an argument of the kernel.
MOST_BLENDED = 100


def checkpoint_roles(count: int) -> list[str]:
    """Returns the roles of `count` checkpoints that are averaged in one graft: `checkpoint`, `checkpoint-2` and so on.

    A role is an input's name in a plan and in a manifest, such as `base`, `checkpoint-2` or `plus-model-1`.
    """
    return ["checkpoint", *(f"checkpoint-{number}" for number in range(2, count + 1))]


def kind_of(role: str) -> str:
    """Returns `checkpoint`, `base`, `instruct`, `residual` or `model`, given an input's role such as `plus-model-1`."""
    return role.removeprefix("plus-").partition("-")[0]


def flag_of(role: str) -> str:
    """Returns the flag that names the input with this role, such as `--plus-model` for `plus-model-1`."""
    return "--" + role.rstrip("-0123456789")


def _check_scale(scale: object, name: str = "scale") -> None:
    if isinstance(scale, bool) or not isinstance(scale, int | float) or not math.isfinite(scale):
        advice = ". Only `regraft merge` and `regraft run` take auto" if (name, scale) == ("scale", "auto") else ""
        raise UsageError(f"the {name} must be a finite number, such as 0.8, not {scale!r}{advice}")


@dataclass(frozen=True)
class Rule:
    """A rule that grafts the tensors whose names fit the glob `match` differently from the rest.

    It either keeps the checkpoint's or the instruct model's values, or adds the residual at another scale.
    """

    match: str
    keep: Side | None = None
    scale: float | None = None

    def __post_init__(self) -> None:
        if (self.keep is None) == (self.scale is None) or self.keep not in (None, *get_args(Side)):
            raise UsageError(f"the rule for {self.match!r} needs either `keep` (checkpoint or instruct) or `scale`")
        if self.scale is not None:
            _check_scale(self.scale)


@dataclass(frozen=True)
class Plus:
    """An extra residual to add beside the instruction residual: a stored residual, or a model minus the base model."""

    kind: Literal["model", "residual"]
    location: str  # An absolute path or a hub id.
    scale: float = 1.0

    def __post_init__(self) -> None:
        _check_scale(self.scale, f"scale of {self.location}")


class Option(NamedTuple):
    """What a user is told about one option, in `--help` and in the reference of config keys."""

    help: str
    metavar: str | None = None  # The value's name in `--help`.
    default: Any = None
    choices: tuple[str, ...] = ()


def _option(default: Value, help_text: str, metavar: str | None = None) -> Value:
    """Declares a field of GraftOptions that users set."""
    return field(default=default, metadata={"help": help_text, "metavar": metavar})


@dataclass(frozen=True)
class GraftOptions:
    """Everything besides the input models that decides a graft's content. Its manifest stores these fields by name."""

    scale: float = _option(
        1.0, "How much of the residual to add. In a run or a merge, `auto` tries several scales and picks one.", "S"
    )
    save_dtype: str = _option("bf16", "The dtype of the grafted weights: bf16, fp16 or fp32.", "D")
    rules: tuple[Rule, ...] = _option((), "Exceptions by tensor name. The first rule that fits a tensor applies.")
    allow_partial: bool = _option(
        False, "Graft even if some weight matrices get no residual, or the residual has tensors that match nothing."
    )
    allow_unrelated: bool = _option(False, "Go on even if the inputs' values show that they do not belong together.")
    rope: Side = _option("checkpoint", "Whose position settings to write, if the two models' settings differ.")
    special_token_rows: SpecialTokenRows = _option(
        "graft", "Whether the special tokens' rows are grafted, or copied from the instruct model."
    )
    search: str | None = None  # The settings of the search that finds `scale`, if the user asked for `auto`.
    domain_scale: float = _option(
        1.0, "How much of what training changed to keep. Any value but 1 needs the base model.", "D"
    )
    plus: tuple[Plus, ...] = _option((), "Further residuals to add, such as a safety or a reasoning model's.")

    def __post_init__(self) -> None:
        _check_scale(self.scale)
        _check_scale(self.domain_scale, "domain scale")
        if len(self.plus) > MOST_BLENDED:
            raise UsageError(f"{len(self.plus)} further residuals are more than the limit of {MOST_BLENDED}")
        object.__setattr__(self, "save_dtype", save_dtype_name(self.save_dtype))
        for name, option in OPTIONS.items():
            if option.choices and getattr(self, name) not in option.choices:
                raise UsageError(f"{name} must be {' or '.join(option.choices)}, not {getattr(self, name)!r}")

    @property
    def takes_instruct_values(self) -> bool:
        """True if some values are copied from the instruct model, so that a stored residual is not enough."""
        return self.special_token_rows == "instruct" or any(rule.keep == "instruct" for rule in self.rules)

    @property
    def is_blend(self) -> bool:
        """True if the graft scales what training changed, or adds further residuals."""
        return self.domain_scale != 1 or bool(self.plus)

    @property
    def needs_base_values(self) -> bool:
        """True if the base's weights must be read even when a stored residual is given."""
        return self.domain_scale != 1 or any(further.kind == "model" for further in self.plus)

    @property
    def plus_by_role(self) -> dict[str, Plus]:
        return {f"plus-{further.kind}-{number}": further for number, further in enumerate(self.plus, 1)}

    def rule_for(self, name: str) -> Rule | None:
        """Returns the first rule that fits a tensor's name, or None."""
        for rule in self.rules:
            if fnmatchcase(name, rule.match):
                return rule
        return None


def _choices(annotation: object) -> tuple[str, ...]:
    return get_args(annotation) if get_origin(annotation) is Literal else ()


# The models that a graft's residual comes from. In a config, they are the `model` section.
INPUTS: Mapping[str, Option] = {
    "residual": Option("A stored residual: a folder or a hub id.", "DIR"),
    "base": Option("The base model, which training starts from: a folder or a hub id.", "B"),
    "instruct": Option("The base's instruct model. Beside a stored residual, it supplies only its chat settings.", "I"),
}
# Every option that users set. The device is no field of GraftOptions, because it does not change the output.
OPTIONS: Mapping[str, Option] = {
    **{
        declared.name: Option(default=declared.default, choices=_choices(declared.type), **declared.metadata)
        for declared in fields(GraftOptions)
        if declared.metadata
    },
    "device": Option("Compute with torch on this device, such as `cpu` or `cuda:0`, and not with the fused kernel."),
}

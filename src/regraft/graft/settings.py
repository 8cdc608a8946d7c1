"""The `model` and `graft` sections of a config."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from regraft.errors import UsageError
from regraft.graft.options import GraftOptions, Rule, Side
from regraft.settings import PathOrHubId, Settings
from regraft.weights.dtypes import save_dtype_name


class ModelSettings(Settings):
    base: PathOrHubId | None = None
    """The base model, which training starts from: a folder or a hub id."""
    instruct: PathOrHubId | None = None
    """Its instruct sibling. Beside `residual`, it only lends its chat settings."""
    residual: PathOrHubId | None = None
    """A stored residual."""

    @property
    def grafts(self) -> bool:
        return bool(self.instruct or self.residual)


class RuleSettings(Settings):
    match: str
    """A glob over whole tensor names."""
    keep: Side | None = None
    """Keep this side's values."""
    scale: float | None = None
    """Or graft at this scale."""

    @model_validator(mode="after")
    def _one_action(self) -> Self:
        if (self.keep is None) == (self.scale is None):
            raise ValueError("a rule needs either `keep` or `scale`")
        return self


class GraftSettings(Settings):
    scale: float = 1.0
    """How much of the residual to add."""
    save_dtype: Literal["bf16", "fp16", "fp32"] = "bf16"
    """The dtype of the grafted weights."""
    rules: list[RuleSettings] = []
    """Exceptions by tensor name. The first that fits wins."""
    allow_partial: bool = False
    """Graft even if weight matrices get no residual, or the residual has tensors that find no home."""
    allow_unrelated: bool = False
    """Graft even if the inputs' values say that they do not belong together."""
    rope: Side = "checkpoint"
    """Whose position settings to write, where they differ."""
    special_token_rows: Literal["graft", "instruct"] = "graft"
    """Graft the special tokens' rows, or take the instruct model's."""
    device: str | None = None
    """Compute with torch on this device, not with the fused kernel."""

    @field_validator("save_dtype", mode="before")
    @classmethod
    def _any_spelling(cls, given: Any) -> str:
        try:
            return save_dtype_name(given)
        except UsageError as error:
            raise ValueError(str(error)) from None

    def options(self) -> GraftOptions:
        rules = tuple(Rule(**rule.model_dump()) for rule in self.rules)
        return GraftOptions(rules=rules, **self.model_dump(exclude={"rules", "device"}))

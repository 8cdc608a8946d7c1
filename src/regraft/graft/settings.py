"""The `model` and `graft` sections of a config."""

import json
import math
from contextlib import suppress
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from regraft.checkpoints.weights.dtypes import save_dtype_name
from regraft.core.errors import UsageError
from regraft.core.settings import PathOrHubId, Settings
from regraft.graft.options import GraftOptions, Plus, Rule, Side
from regraft.graft.sources import ResidualSource


class ModelSettings(Settings):
    base: PathOrHubId | None = None
    """The base model, which training starts from: a folder or a hub id."""
    instruct: PathOrHubId | None = None
    """Its instruct sibling. Beside `residual`, it only supplies its chat settings."""
    residual: PathOrHubId | None = None
    """A stored residual."""

    @property
    def chat_source(self) -> str | None:
        """Whichever has the chat settings."""
        return self.instruct or self.residual

    @property
    def grafts(self) -> bool:
        return bool(self.chat_source)

    def locate(self, graft: "GraftSettings", may_export: bool = False) -> ResidualSource:
        return ResidualSource.locate(self.residual, self.base, self.instruct, graft.options(), may_export)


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


class PlusSettings(Settings):
    model: PathOrHubId | None = None
    """A model that was tuned from the base: the difference between them is added."""
    residual: PathOrHubId | None = None
    """Or a stored residual."""
    scale: float = 1.0
    """How much of it to add."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.model is None) == (self.residual is None):
            raise ValueError("a further residual needs either `model` or `residual`")
        return self

    def option(self) -> Plus:
        return Plus("model" if self.model else "residual", str(self.model or self.residual), self.scale)


class SearchSettings(Settings):
    scales: list[float] = Field([0.5, 0.75, 0.9, 1.0, 1.1], min_length=1, max_length=50)
    """The scales to try."""
    keeping: list[str] = ["instructions", "stops"]
    """The metrics that a scale must keep."""
    keep: float = Field(0.95, ge=0, le=1)
    """How much of each, against the best that any scale reached."""
    metric: str | None = None
    """Among the scales that do, the best by this wins. Left out: `questions`, else `knowledge`, else `domain_loss`."""

    def as_option(self) -> str:
        """Returns the text that a manifest records."""
        return _compact({"version": 2, **self.model_dump()})


def search_as_version_1(option: str) -> str:
    """Returns how earlier releases recorded these search settings. Their default metric was `domain_loss`."""
    settings = {name: value for name, value in json.loads(option).items() if name != "version"}
    return _compact(settings | {"metric": settings["metric"] or "domain_loss"})


def _compact(settings: dict[str, Any]) -> str:
    return json.dumps(settings, separators=(",", ":"), ensure_ascii=False)


class GraftSettings(Settings):
    scale: float | Literal["auto"] = 1.0
    """How much of the residual to add. auto: try several, and write the winner."""
    search: SearchSettings = SearchSettings()
    domain_scale: float = 1.0
    """How much of what training changed to keep. Anything but 1 needs `model.base`."""
    plus: list[PlusSettings] = []
    """Further residuals, such as a safety or a reasoning model's."""
    save_dtype: Literal["bf16", "fp16", "fp32"] = "bf16"
    """The dtype of the grafted weights."""
    rules: list[RuleSettings] = []
    """Exceptions by tensor name. The first that fits wins."""
    allow_partial: bool = False
    """Graft even if weight matrices get no residual, or the residual has tensors that match none."""
    allow_unrelated: bool = False
    """Graft even if the inputs' values say that they do not belong together."""
    rope: Side = "checkpoint"
    """Whose position settings to write, where they differ."""
    special_token_rows: Literal["graft", "instruct"] = "graft"
    """Graft the special tokens' rows, or take the instruct model's."""
    device: str | None = None
    """Compute with torch on this device, not with the fused kernel."""
    cluster: str | None = Field(None, pattern=r"^(auto|(ray://)?[\w.:\[\]-]+:\d{1,5})$")
    """A Ray cluster to graft on: `auto`, `HOST:6379` or `ray://HOST:10001`. Needs the `ray` extra."""

    @field_validator("scale", mode="before")
    @classmethod
    def _number_or_auto(cls, given: Any) -> Any:
        with suppress(TypeError, ValueError):
            if given == "auto" or (math.isfinite(float(given)) and not isinstance(given, bool)):
                return given
        raise ValueError(f"must be a number such as 0.8, or auto, not {given!r}")

    @field_validator("save_dtype", mode="before")
    @classmethod
    def _any_spelling(cls, given: Any) -> str:
        try:
            return save_dtype_name(given)
        except UsageError as error:
            raise ValueError(str(error)) from None

    def options(self) -> GraftOptions:
        rules = tuple(Rule(**rule.model_dump()) for rule in self.rules)
        others = self.model_dump(exclude={"rules", "device", "cluster", "scale", "search"})
        others["plus"] = tuple(each.option() for each in self.plus)
        if self.scale == "auto":
            return GraftOptions(rules=rules, search=self.search.as_option(), **others)
        return GraftOptions(self.scale, rules=rules, **others)

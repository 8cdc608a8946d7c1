"""The `model` and `graft` sections of a config."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from regraft.checkpoints.weights.dtypes import SaveDTypeName, save_dtype_name
from regraft.core.errors import UsageError
from regraft.core.settings import PathOrHubId, Settings
from regraft.graft.options import INPUTS, OPTIONS, GraftOptions, Plus, Rule, Side, SpecialTokenRows
from regraft.graft.sources import ResidualSource


def _declared(name: str) -> Any:
    """Returns the pydantic field for a graft's input or option, with its default and help from `options.py`."""
    option = INPUTS.get(name) or OPTIONS[name]
    return Field([] if option.default == () else option.default, description=option.help)


class ModelSettings(Settings):
    base: PathOrHubId | None = _declared("base")
    instruct: PathOrHubId | None = _declared("instruct")
    residual: PathOrHubId | None = _declared("residual")

    @property
    def chat_source(self) -> str | None:
        """The path or hub id that the chat template comes from: the instruct model's, or else the stored residual's."""
        return self.instruct or self.residual

    @property
    def grafts(self) -> bool:
        """True if the config names enough models for its checkpoints to be grafted."""
        return bool(self.chat_source)

    def locate(
        self, graft: "GraftSettings", may_export: bool = False, *, may_be_direct: bool = False
    ) -> ResidualSource:
        """Finds the stored residual, the base and the instruct model that the config names, and downloads hub ids."""
        return ResidualSource.locate(
            self.residual, self.base, self.instruct, graft.options(), may_export, may_be_direct=may_be_direct
        )


class RuleSettings(Settings):
    match: str
    """A glob that must match a tensor's whole name."""
    keep: Side | None = None
    """Keep this model's values in the matching tensors, and graft nothing onto them."""
    scale: float | None = None
    """Graft the matching tensors at this scale. A rule has either `keep` or `scale`."""

    @model_validator(mode="after")
    def _one_action(self) -> Self:
        with _as_value_error():
            Rule(**self.model_dump())
        return self


class PlusSettings(Settings):
    model: PathOrHubId | None = None
    """A model that was tuned from the base. The model minus the base is added."""
    residual: PathOrHubId | None = None
    """A stored residual to add, in place of `model`."""
    scale: float = Plus.scale
    """How much of this further residual to add."""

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
    """The metrics on which a scale must stay close to the best scale."""
    keep: float = Field(0.95, ge=0, le=1)
    """A scale can win only if, on each metric in `keeping`, it reaches this share of the best scale's score."""
    metric: str | None = None
    """The metric that picks the winner among those scales.

    Default: `questions`, else `knowledge`, else `domain_loss`.
    """

    def as_option(self) -> str:
        """Returns the settings of the search for the best scale as JSON text, which the graft's manifest records."""
        return _compact({"version": 2, **self.model_dump()})


def search_as_version_1(option: str) -> str:
    """Returns the JSON text of the scale search's settings, `option`, in the form that earlier releases recorded.

    Their default metric was `domain_loss`.
    """
    settings = {name: value for name, value in json.loads(option).items() if name != "version"}
    return _compact(settings | {"metric": settings["metric"] or "domain_loss"})


def _compact(settings: dict[str, Any]) -> str:
    return json.dumps(settings, separators=(",", ":"), ensure_ascii=False)


@contextmanager
def _as_value_error() -> Iterator[None]:
    """Turns a UsageError into a ValueError, which pydantic reports together with the config key."""
    try:
        yield
    except UsageError as error:
        raise ValueError(str(error)) from None


class GraftSettings(Settings):
    scale: float | Literal["auto"] = _declared("scale")
    search: SearchSettings = SearchSettings()
    domain_scale: float = _declared("domain_scale")
    plus: list[PlusSettings] = _declared("plus")
    save_dtype: SaveDTypeName = _declared("save_dtype")
    rules: list[RuleSettings] = _declared("rules")
    allow_partial: bool = _declared("allow_partial")
    allow_unrelated: bool = _declared("allow_unrelated")
    rope: Side = _declared("rope")
    special_token_rows: SpecialTokenRows = _declared("special_token_rows")
    device: str | None = _declared("device")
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
        with _as_value_error():
            return save_dtype_name(given)

    def options(self) -> GraftOptions:
        """Returns these settings as the options that a graft takes and its manifest records."""
        rules = tuple(Rule(**rule.model_dump()) for rule in self.rules)
        others = self.model_dump(exclude={"rules", "device", "cluster", "scale", "search"})
        others["plus"] = tuple(further.option() for further in self.plus)
        if self.scale == "auto":
            return GraftOptions(rules=rules, search=self.search.as_option(), **others)
        return GraftOptions(self.scale, rules=rules, **others)

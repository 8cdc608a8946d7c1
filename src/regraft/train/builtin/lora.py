"""The `train.lora` section of a config, and the layers of a model that it adapts."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

from pydantic import Field, field_validator

from regraft.core.errors import UsageError
from regraft.core.formatting import few
from regraft.core.settings import Settings

_FOUR_BITS = ("4", "4bit", "nf4", "int4")
_ROUTERS = ("gate", "router", "shared_expert_gate")


class LoraSettings(Settings):
    rank: int = Field(16, ge=1, le=1024)
    """The rank of each layer's update. A higher rank learns more, and makes a larger checkpoint."""
    alpha: float | None = Field(None, gt=0)
    """The update is multiplied by alpha / rank. Left out: twice the rank."""
    targets: list[str] = []
    """The linear layers to adapt: a part of a name, such as `q_proj`, or a glob. Left out: all but the head."""
    quantize: bool = False
    """Hold the base's linear layers in 4 bits while training, which is QLoRA."""

    @field_validator("targets", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        names = given.replace(",", " ").split() if isinstance(given, str) else given or []
        return [] if names in (["all"], ["all-linear"]) else names

    @field_validator("quantize", mode="before")
    @classmethod
    def _any_word_for_4_bits(cls, given: Any) -> Any:
        word = str(given).lower().replace("-", "").replace(" ", "")
        if word not in (*_FOUR_BITS, "true", "yes", "on", "false", "no", "off", "none"):
            raise ValueError(f"must be true, which holds the base in 4 bits, or false, not {given!r}")
        return word in (*_FOUR_BITS, "true", "yes", "on")

    @property
    def alpha_in_force(self) -> float:
        return self.alpha or 2.0 * self.rank

    def in_force(self) -> dict[str, Any]:
        """Returns the settings in a form that is equal whenever two configs train the same adapter."""
        return self.model_dump() | {"alpha": self.alpha_in_force, "targets": sorted(set(self.targets))}

    def __str__(self) -> str:
        targets = f", on {few(sorted(self.targets), 10)}" if self.targets else ""
        return f"{'QLoRA' if self.quantize else 'LoRA'} of rank {self.rank} and alpha {self.alpha_in_force:g}{targets}"


def linear_layers(model: Any) -> dict[str, Any]:
    """Returns the model's linear layers by name, without the head and the routers of a mixture of experts."""
    from torch.nn import Linear
    from transformers.pytorch_utils import Conv1D

    head = model.get_output_embeddings()
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, Linear | Conv1D) and layer is not head and name.rpartition(".")[2] not in _ROUTERS
    }


def adapted_layers(model: Any, settings: LoraSettings, frozen: Collection[Any]) -> dict[str, Any]:
    """Returns the layers that get an adapter, by name. A layer whose weight is among `frozen` gets none.

    Raises UsageError if a target fits no layer.
    """
    frozen_ids = set(map(id, frozen))
    layers = {name: layer for name, layer in linear_layers(model).items() if id(layer.weight) not in frozen_ids}
    chosen = {} if settings.targets else layers
    for target in settings.targets:
        found = {name: layer for name, layer in layers.items() if fnmatchcase(f".{name}.", f"*.{target}.*")}
        if not found:
            kinds = few(dict.fromkeys(name.rpartition(".")[2] for name in layers), 20)
            raise UsageError(
                f"train.lora.targets: no layer that can be adapted fits {target}. Those layers are {kinds}. "
                "To train the embedding or the head, remove train.lora."
            )
        chosen |= found
    if not chosen:
        raise UsageError("train.freeze: fits every layer that train.lora could adapt. Name fewer tensors.")
    return chosen

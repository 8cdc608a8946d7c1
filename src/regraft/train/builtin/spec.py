"""The settings that the built-in trainer is given, and the prefixes of the output lines that regraft looks for."""

from typing import Any, Literal

from pydantic import BaseModel

from regraft.data.settings import DataSettings, DataSource, Written
from regraft.train.builtin.lora import LoraSettings

PERMANENT_ERROR = "regraft cannot train: "  # Starts the line of an error that no retry would mend.
ALREADY_FINISHED = "nothing is left to train after "


class TrainerSpec(BaseModel):
    """Everything that the built-in trainer needs to know. It is passed as a JSON file."""

    base: str
    base_name: str  # As the config has it. `base` is its folder on this machine.
    template_from: str | None
    data: DataSettings
    evaluated: list[DataSource]
    written: Written
    cache: str
    start: str | None  # The folder of the weights or the adapter to start from, if they are not the base's.
    resume: str | None
    tokens: int | None
    world_size: int
    from_scratch: bool
    freeze: list[str]
    freezes_towers: bool
    lora: LoraSettings | None
    keeps_freed_memory: bool
    router_bias_rate: float
    weights_dtype: Literal["bfloat16", "float16", "float32"]
    trust_remote_code: bool
    arguments: dict[str, Any]  # For TrainingArguments.

"""The `preflight` section of a config."""

from typing import Literal

from pydantic import Field

from regraft.core.settings import Settings

Predicted = Literal["gpu-memory", "host-memory", "disk"]


class PreflightSettings(Settings):
    min_gpus: int = Field(0, ge=0)
    """The fewest GPUs to train on."""
    min_vram_mib: float = Field(0, ge=0)
    """The least memory that each chosen GPU has, in MiB."""
    min_ram_gb: float = Field(0, ge=0)
    """The least host memory, within the container's limit."""
    min_free_disk_gb: float = Field(0, ge=0)
    """The least free space where `output_dir` is."""
    parameters: int | None = Field(None, gt=0)
    """The model's number of parameters, for the predictions if its config cannot be read."""
    only_warn: list[Predicted] = []
    """The predictions that only warn, and do not stop the run."""

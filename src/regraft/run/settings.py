"""The `merge` section of a config."""

from typing import Literal

from pydantic import Field

from regraft.core.settings import LocalPath, Settings


class MergeSettings(Settings):
    out: LocalPath | None = None
    """Keep grafts, undo records and `best` in this folder, not in the trainer's. It then stands for ROOT."""
    checkpoints: Literal["all", "last"] = "all"
    """Which checkpoints get a graft. last: only the newest, once no more can come. `tune` still tries them all."""
    poll_seconds: float = Field(60, gt=0)
    """How often a watch looks for new checkpoints."""
    idle_limit_seconds: float = Field(1200, ge=0)
    """A watch ends after this long with nothing new. 0: never."""
    stable_seconds: float = Field(0, ge=0)
    """Wait with a checkpoint until none of its files has changed for this long."""
    skip_done: bool = True
    """If false, graft again what is done and try again what failed. The grafts of cleaned-up checkpoints stay."""
    retries: int = Field(2, ge=0, le=50)
    """How often a transient error is tried again. A watch then starts over, until it is idle."""
    retry_cooldown_seconds: float = Field(120, ge=0)
    """The wait before each retry."""
    parallel: int = Field(1, ge=1)
    """How many grafts run at once, on each node. One keeps most disks busy."""
    nice: int = Field(10, ge=0, le=19)
    """The nice level of regraft's child processes while a trainer runs: from 0, the usual priority, to 19."""
    drop_caches: bool = False
    """After a graft, evict its inputs and output from the page cache."""
    gpu_reset: bool = False
    """After a graft, try to reset each GPU that has no process on it."""
    python_bin: str | None = None
    """The interpreter for child processes; regraft must be installed in it. Left out: this one."""

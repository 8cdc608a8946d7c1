"""The `retention` section of a config."""

from typing import Annotated, Literal

from pydantic import ByteSize, Field, PlainSerializer

from regraft.core.settings import Settings


class Keep(Settings):
    """A policy: whatever one of these keys selects is kept."""

    latest: int = Field(1, ge=1)
    """The newest N."""
    every: int | None = Field(None, ge=1)
    """Every Nth of the run's checkpoints, counting those already cleaned up."""
    best: int = Field(0, ge=0)
    """The N best: as for ROOT/best, or by `metric`."""


class RetentionSettings(Settings):
    checkpoints: Keep = Keep()
    """Which checkpoints keep their own weights and training state."""
    grafts: Keep | None = None
    """Which grafts are kept, with the same keys. Left out: all."""
    metric: str | None = None
    """What `best` ranks by: a graft's score, or a key of the trainer's log. Left out: as ROOT/best, or `eval_loss`."""
    higher_is_better: bool | None = None
    """Whether a higher `metric` is better. Left out: yes, unless it is a loss or a perplexity."""
    disk_budget: Annotated[ByteSize, Field(gt=0), PlainSerializer(int)] | None = None
    """The most that ROOT should hold, such as `500GB`. Above it, what the policies keep goes too, oldest first.

    A graft that is the last copy of its checkpoint goes only with `prune_final_grafts`.
    """
    undo: Literal["exact", "rounded", "none"] = "exact"
    """What `regraft ungraft` can give back. exact: every bit. rounded: fp32 comes back as bf16. none: nothing."""
    allow_lossy: bool = False
    """Let a graft that is partial, or was warned of its lineage, stand in for its checkpoint."""
    allow_gated: bool = False
    """Let a graft that failed the gate, or still awaits it, stand in for its checkpoint."""
    allow_unpublished: bool = False
    """Let a checkpoint or its graft go although an upload or the backup is pending, or has failed."""
    allow_exported: bool = False
    """Let an export, to which no residual was added, stand in for its checkpoint."""
    prune_final_grafts: bool = False
    """Let a graft go even when it is the last copy of its checkpoint."""
    prune_ungrafted: bool = False
    """In a run that grafts nothing, let old checkpoints go."""

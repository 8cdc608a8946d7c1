"""The facts about a model and its training from which memory, disk and time are predicted."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelSize:
    """A model's dimensions. A figure that is not known is 0."""

    parameters: int
    layers: int = 0
    hidden: int = 0
    active_width: int = 0  # The width of a layer's feed-forward part, or of all the experts that one token uses.
    vocabulary: int = 0
    tied_parameters: int = 0  # The size of the embedding, if the head shares it.
    largest_tensor: int = 0
    factored_states: int = 0  # The values that Adafactor keeps: a row and a column for each matrix.
    side_file_bytes: int = 0
    idle_parameters: int = 0  # The parameters of the experts that one token does not use.
    frozen_parameters: int = 0


@dataclass(frozen=True)
class Workload:
    """A model's size and the training settings, such as ZeRO stage and batch, that decide its memory and speed."""

    model: ModelSize
    zero_stage: int  # 0 without ZeRO.
    processes: int  # On each node.
    world_size: int
    on_gpu: bool
    weight_bytes: int  # The bytes of one weight, in the copy that computes.
    mixed_precision: bool
    adafactor: bool
    offload_optimizer: bool
    offload_weights: bool
    gathers_weights: bool  # Whether ZeRO-3 also saves whole weights.
    micro_batch: int
    sequence_length: int
    checkpointing: bool
    accumulates: bool
    rounds_pinned: bool  # True if torch rounds each pinned buffer up to a power of two.

    @property
    def trained(self) -> int:
        return self.model.parameters - self.model.frozen_parameters

    @property
    def optimizer_bytes(self) -> int:
        """The size of the optimizer's state over all ranks, including ZeRO's fp32 master weights."""
        count = self.trained
        if self.zero_stage:  # ZeRO hands the optimizer flat vectors, which Adafactor cannot factor.
            return count * (8 if self.adafactor else 12)
        return 4 * self.model.factored_states if self.adafactor else 2 * count * self.weight_bytes

"""The facts about a model and its training from which memory, disk and time are predicted."""

from dataclasses import dataclass
from typing import Literal

LOGITS_AT_ONCE = 1 << 27  # The built-in trainer's loss holds at most this many logits.
Optimizer = Literal["adamw", "8bit", "adafactor"]
# NF4 with its scales, which are quantised too: 4 bits, and 8 more for each 64 values.
_QUANTISED_BYTES = 0.516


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
    query_width: int = 0  # The width of all attention heads together.
    has_head_norms: bool = False  # Each head's query and key are normalised, as in Qwen3.
    key_width: int = 0
    vocabulary_layers: tuple[str, ...] = ()  # The short names of the embedding and, unless it is tied, the head.
    linear_parameters: int = 0  # The parameters that QLoRA holds in 4 bits.
    adapter_parameters: int = 0  # The size of a LoRA adapter: the config's, or else one with the default settings.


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
    optimizer: Optimizer
    offload_optimizer: bool
    offload_weights: bool
    gathers_weights: bool  # Whether ZeRO-3 also saves whole weights.
    micro_batch: int
    sequence_length: int
    checkpointing: bool
    accumulates: bool
    rounds_pinned: bool  # True if torch rounds each pinned buffer up to a power of two.
    adapter: bool = False
    quantized: bool = False
    chunks_loss: bool = True
    masks_attention: bool = True  # Packed documents are kept apart by a mask.

    @property
    def trained(self) -> int:
        return self.model.adapter_parameters if self.adapter else self.model.parameters - self.model.frozen_parameters

    @property
    def trained_bytes(self) -> int:
        """The bytes of one value that is trained, and of its gradient. An adapter is always in fp32."""
        return 4 if self.adapter else self.weight_bytes

    @property
    def all_weight_bytes(self) -> int:
        """The size of the weights that compute, with any adapter."""
        in_4_bits = self.model.linear_parameters if self.quantized else 0
        base = (self.model.parameters - in_4_bits) * self.weight_bytes + round(in_4_bits * _QUANTISED_BYTES)
        return base + (4 * self.trained if self.adapter else 0)

    @property
    def optimizer_bytes(self) -> int:
        """The size of the optimizer's state over all ranks, including ZeRO's fp32 master weights."""
        count = self.trained
        if self.zero_stage:  # ZeRO hands the optimizer flat vectors, which Adafactor cannot factor.
            return count * (4 + {"adamw": 8, "8bit": 2, "adafactor": 4}[self.optimizer])
        if self.optimizer == "adafactor":
            return 4 * self.model.factored_states
        return 2 * count * (1 if self.optimizer == "8bit" else self.trained_bytes)

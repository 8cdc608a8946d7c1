"""The memory, speed and link speed of common GPU models, from which training's memory and time are predicted."""

import re
from typing import NamedTuple

from regraft.core.errors import UsageError
from regraft.core.hardware.gpus import Gpu
from regraft.core.hardware.memory import memory_limit

GPUS_A_NODE = 8
# The share of its peak speed that a card reaches in training, without checkpointing. These are about the medians of
# llm-foundry's tables for eight H100s and for eight A100s (scripts/train/benchmarking/README.md). Every other card
# takes the figure of the card that it resembles more.
_LIKE_H100, _LIKE_A100 = 0.41, 0.55
# A GeForce card multiplies at half the speed that its memory could feed, so it comes nearer to its peak. torchtune's
# LoRA reaches 0.92 on an RTX 4090, with torch.compile, which regraft does not use.
_GEFORCE = 0.8
PCIE = 20e9  # In bytes a second. Like the other links' speeds, it is a guess at what collectives reach.


class Card(NamedTuple):
    """One model of GPU, or this machine's CPU: its memory and its speeds."""

    name: str
    mib: int
    tflops: float  # The peak for dense matrices in bf16.
    bandwidth: float  # Of its memory, in GB a second.
    utilisation: float  # The share of the peak that training reaches.
    link: float = PCIE
    tflops_in_fp32: float | None = None  # Left out: an eighth, since fp32 does not use the tensor cores.

    @property
    def memory(self) -> int:
        return self.mib << 20

    def flops(self, value_bytes: int) -> float:
        """Returns the peak operations a second, for values of that many bytes."""
        return 1e12 * (self.tflops if value_bytes == 2 else self.tflops_in_fp32 or self.tflops / 8)


CARDS = (
    Card("L4", 23_034, 121, 300, _LIKE_H100),
    Card("A10", 23_028, 125, 600, _LIKE_H100),
    Card("RTX3090", 24_576, 71, 936, _GEFORCE),
    Card("RTX4090", 24_564, 165, 1008, _GEFORCE),
    Card("RTX5090", 32_607, 209, 1792, _GEFORCE),
    Card("A100-40GB", 40_960, 312, 1555, _LIKE_A100, 200e9),
    Card("A40", 46_068, 150, 696, _LIKE_A100),
    Card("L40S", 46_068, 362, 864, _LIKE_H100),
    Card("A6000", 49_140, 155, 768, _LIKE_A100),
    Card("A100", 81_920, 312, 2039, _LIKE_A100, 200e9),
    Card("H100", 81_559, 989, 3350, _LIKE_H100, 350e9),
    Card("H100-PCIe", 81_559, 756, 2000, _LIKE_H100),
    Card("H100-NVL", 95_830, 835, 3900, _LIKE_H100),
    Card("H200", 143_771, 989, 4800, _LIKE_H100, 350e9),
    Card("B200", 183_359, 2250, 8000, _LIKE_H100, 650e9),
)


class Machine(NamedTuple):
    """A number of GPUs of one model, on as many nodes as they need. With no GPU, `card` describes the CPU."""

    gpus: int
    card: Card

    @property
    def nodes(self) -> int:
        return max(-(-self.gpus // GPUS_A_NODE), 1)

    def __str__(self) -> str:
        return f"{self.gpus}x{self.card.name}" if self.gpus else self.card.name


def card_like(gpu: Gpu) -> Card:
    """Returns a GPU of this machine as a card. One that is not listed gets the speeds of the nearest in memory."""
    memory = gpu.total or memory_limit()
    named = [card for card in CARDS if _plain(card.name) in _plain(gpu.name).replace("a100pcie", "a100")]
    nearest = min(reversed(named) if named else CARDS, key=lambda card: abs(card.memory - memory) >> 31)
    return nearest._replace(mib=memory >> 20, name=nearest.name if named else gpu.name)


def parse_gpus(text: str) -> Machine:
    """Parses a value of --gpus, such as `8xH100`, `8 × a100-80gb` or `H200`."""
    found = re.fullmatch(r"\s*(?:([0-9]{1,5})\s*[x×*]\s*)?(.*)", text.lower(), re.DOTALL)
    assert found
    count, cards = int(found[1] or 1), {_plain(card.name): card for card in CARDS}
    if (card := cards.get(_plain(found[2]))) is None:
        known = ", ".join(card.name for card in CARDS)
        raise UsageError(f"--gpus {text}: write a count and a card, such as 8xH100, or cpu. The cards are {known}.")
    if not count or (count > GPUS_A_NODE and count % GPUS_A_NODE):
        raise UsageError(f"--gpus {text}: give 1 to {GPUS_A_NODE} GPUs, or whole nodes of {GPUS_A_NODE}.")
    return Machine(count, card)


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|sxm[45]?|hbm3e?|80 ?gb|[^a-z0-9]", "", name.lower())

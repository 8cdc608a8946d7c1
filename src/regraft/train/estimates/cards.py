"""The memory, speed and link speed of common GPU models, from which training's memory and time are predicted."""

import re
from typing import NamedTuple

from regraft.core.errors import UsageError

GPUS_A_NODE = 8
# The share of its peak speed that a card reaches in training, without checkpointing. These are about the medians of
# llm-foundry's tables for eight H100s and for eight A100s (scripts/train/benchmarking/README.md). Every other card
# takes the figure of the card that it resembles more.
_LIKE_H100, _LIKE_A100 = 0.41, 0.55
PCIE = 20e9  # In bytes a second. Like the other links' speeds, it is a guess at what collectives reach.


class Card(NamedTuple):
    """One model of GPU: its memory, its peak speed, the share of that which training reaches, and its link speed."""

    name: str
    mib: int
    tflops: float  # Dense, in bf16.
    utilisation: float
    link: float = PCIE

    @property
    def memory(self) -> int:
        return self.mib << 20


CARDS = (
    Card("L4", 23_034, 121, _LIKE_H100),
    Card("A10", 23_028, 125, _LIKE_H100),
    Card("RTX3090", 24_576, 71, _LIKE_A100),
    Card("RTX4090", 24_564, 165, _LIKE_A100),
    Card("RTX5090", 32_607, 209, _LIKE_A100),
    Card("A100-40GB", 40_960, 312, _LIKE_A100, 200e9),
    Card("A40", 46_068, 150, _LIKE_A100),
    Card("L40S", 46_068, 362, _LIKE_H100),
    Card("A6000", 49_140, 155, _LIKE_A100),
    Card("A100", 81_920, 312, _LIKE_A100, 200e9),
    Card("H100", 81_559, 989, _LIKE_H100, 350e9),
    Card("H100-PCIe", 81_559, 756, _LIKE_H100),
    Card("H100-NVL", 95_830, 835, _LIKE_H100),
    Card("H200", 143_771, 989, _LIKE_H100, 350e9),
    Card("B200", 183_359, 2250, _LIKE_H100, 650e9),
)


class Machine(NamedTuple):
    """A number of GPUs of one model, on as many nodes as they need."""

    gpus: int
    card: Card

    @property
    def nodes(self) -> int:
        return -(-self.gpus // GPUS_A_NODE)

    def __str__(self) -> str:
        return f"{self.gpus}x{self.card.name}"


def parse_machine(text: str) -> Machine:
    """Parses a value of --gpus, such as `8xH100`, `8 × a100-80gb` or `H200`."""
    found = re.fullmatch(r"\s*(?:([0-9]{1,5})\s*[x×*]\s*)?(.*)", text.lower(), re.DOTALL)
    assert found
    count, cards = int(found[1] or 1), {_plain(card.name): card for card in CARDS}
    if (card := cards.get(_plain(found[2]))) is None:
        known = ", ".join(card.name for card in CARDS)
        raise UsageError(f"--gpus {text}: write a count and a card, such as 8xH100. The cards are {known}.")
    if not count or (count > GPUS_A_NODE and count % GPUS_A_NODE):
        raise UsageError(f"--gpus {text}: give 1 to {GPUS_A_NODE} GPUs, or whole nodes of {GPUS_A_NODE}.")
    return Machine(count, card)


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|sxm[45]?|hbm3e?|80 ?gb|[^a-z0-9]", "", name.lower())

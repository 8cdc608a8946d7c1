"""Finds the machine that `--gpus` stands for."""

from regraft.inference.devices import visible_gpus
from regraft.train.estimates.cards import GPUS_A_NODE, Machine, card_like, parse_gpus


def machine_named(name: str | None) -> Machine:
    """Returns the GPUs that are named, or this machine's CPU for `cpu`. With no name, it returns this machine."""
    if name is None and (gpus := [gpu for gpu in visible_gpus() if gpu.index >= 0]):
        count = 1 if gpus[0].is_slice else min(len(gpus), GPUS_A_NODE)
        return Machine(count, card_like(min(gpus, key=lambda gpu: gpu.total or 0)))
    if name is None or name.strip().lower() == "cpu":
        from regraft.train.estimates.cpu import this_cpu  # Imported late, because it imports torch.

        return this_cpu()
    return parse_gpus(name)

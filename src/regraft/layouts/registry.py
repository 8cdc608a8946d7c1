"""The list of layouts, and what any folder's own layout says of it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from regraft.errors import InputError
from regraft.layouts.accelerator import AcceleratorCheckpoint
from regraft.layouts.checkpoint import Checkpoint
from regraft.layouts.lightning import LightningCheckpoint
from regraft.layouts.loop import LoopCheckpoint
from regraft.layouts.megatron import MegatronCheckpoint
from regraft.layouts.plain import PlainCheckpoint
from regraft.layouts.sharded import DistributedCheckpoint, ZeroCheckpoint
from regraft.layouts.torchtitan import TorchtitanCheckpoint
from regraft.layouts.torchtune import TorchtuneCheckpoint
from regraft.layouts.trainer import TrainerCheckpoint
from regraft.layouts.verl import VerlCheckpoint
from regraft.weights.index import Weights

# The first that detects a folder has it, so the particular come before the general.
LAYOUTS: list[type[Checkpoint]] = [
    LightningCheckpoint,
    LoopCheckpoint,
    MegatronCheckpoint,
    TrainerCheckpoint,
    VerlCheckpoint,
    TorchtitanCheckpoint,
    TorchtuneCheckpoint,
    AcceleratorCheckpoint,
    ZeroCheckpoint,
    DistributedCheckpoint,
]


def layout_of(*folders: Path) -> type[Checkpoint]:
    """One that is half written, cleaned up or unreadable does not show its layout, so any of them speaks for all."""
    return next((layout for layout in LAYOUTS if _is_among(layout, folders)), PlainCheckpoint)


def _is_among(layout: type[Checkpoint], folders: Sequence[Path]) -> bool:
    for folder in reversed(folders):
        with suppress(OSError):
            if layout.detect(folder):
                return True
    return False


def open_model(folder: Path, *, read_once: bool = False) -> Weights:
    return layout_of(folder).open(folder, read_once=read_once)


def fingerprint(folder: Path) -> str:
    return layout_of(folder).fingerprint_of(folder)


def has_whole_weights(folder: Path) -> bool:
    with suppress(InputError, OSError):
        return bool(open_model(folder).tensors)
    return False

"""Lists the `Checkpoint` class for each trainer's folder layout, and reads any folder with the class that fits it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from regraft.checkpoints.layouts.accelerator import AcceleratorCheckpoint
from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.lightning import LightningCheckpoint
from regraft.checkpoints.layouts.loop import LoopCheckpoint
from regraft.checkpoints.layouts.megatron import MegatronCheckpoint
from regraft.checkpoints.layouts.plain import PlainCheckpoint
from regraft.checkpoints.layouts.sharded import DistributedCheckpoint, ZeroCheckpoint
from regraft.checkpoints.layouts.torchtitan import TorchtitanCheckpoint
from regraft.checkpoints.layouts.torchtune import TorchtuneCheckpoint
from regraft.checkpoints.layouts.trainer import TrainerCheckpoint
from regraft.checkpoints.layouts.verl import VerlCheckpoint
from regraft.checkpoints.weights.index import Weights
from regraft.core.errors import InputError

# A folder gets the first layout that detects it, so the particular layouts come before the general ones.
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
    """Returns the `Checkpoint` class for the trainer that wrote these checkpoint folders, which are of one run.

    A folder that is half written, cleaned up or unreadable does not show which trainer wrote it. So one folder that is
    recognised decides for all of them.
    """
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

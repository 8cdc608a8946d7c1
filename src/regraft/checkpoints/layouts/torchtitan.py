"""Reads torchtitan's checkpoint folders, `step-N`.

Each is a torch distributed checkpoint whose state dict has the model's tensors at its top level, beside the training
state.
"""

from functools import cached_property, lru_cache
from pathlib import Path

from regraft.checkpoints.layouts.sharded import DistributedCheckpoint
from regraft.checkpoints.weights import dcp
from regraft.checkpoints.weights.index import Weights, find_entry_file
from regraft.checkpoints.weights.tensors import Tensor
from regraft.core.errors import InputError

# Only this many bytes of the metadata are searched, because the embedding or its optimizer state is the first entry.
_LOOKED_AT = 1 << 20
_OTHER_METADATA = "metadata.pkl"  # torchtitan's second checkpointer writes this file, and has a format of its own.


class TorchtitanCheckpoint(DistributedCheckpoint):
    end_markers = (dcp.METADATA,)

    @classmethod
    def detect(cls, folder: Path) -> bool:
        if (metadata := folder / dcp.METADATA).is_file():
            return _names_its_embedding(metadata, metadata.stat().st_ctime_ns)
        return folder.name.startswith("step-") and (folder / _OTHER_METADATA).is_file()

    @classmethod
    def open(cls, folder: Path, *, read_once: bool = False) -> Weights:
        """Returns the checkpoint's tensors under torchtitan's own names.

        The module `torchtitan_model` later gives them transformers' names, for which it needs the base model's config.
        """
        if (folder / _OTHER_METADATA).is_file() and not (folder / dcp.METADATA).is_file():
            raise InputError(f"{folder}: is in torch_checkpointing's format. Save with torchtitan's DCP checkpointer.")
        if (folder / dcp.METADATA).is_file() and not find_entry_file(folder):
            on_top = {name: entry for name, entry in dcp.read_dcp(folder).items() if isinstance(entry, Tensor)}
            if any("tok_embeddings" in name for name in on_top):
                return Weights(on_top, {}, f"torchtitan's distributed checkpoint in {folder.name}")
        return super().open(folder, read_once=read_once)

    @cached_property
    def _holds_an_average(self) -> bool:
        return dcp.METADATA in self.contents and not self.why_incomplete and bool(dcp.read_dcp(self.path).get("ema"))

    def _owns(self, name: str) -> bool:
        """True if clean-up is allowed to delete the file `name` of this checkpoint.

        No file may be deleted if the checkpoint holds a moving average of the weights, because an undo record cannot
        rebuild that average.
        """
        return super()._owns(name) and not self._holds_an_average


@lru_cache(maxsize=4096)
def _names_its_embedding(metadata: Path, version: int) -> bool:
    with metadata.open("rb") as file:
        return b"tok_embeddings." in file.read(_LOOKED_AT)

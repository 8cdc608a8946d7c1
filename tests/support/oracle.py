"""What must hold after any fault, and after anything that a user does.

Every checkpoint's weights can be had back bit for bit, and a good checkpoint can be resumed; with a backup, also after
the disk is gone. The oracle asks the product only to `restore` and to `ungraft`, names no input to either, and compares
the result with what was saved.
"""

import io
import logging
import os
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load

from regraft import RegraftError
from regraft.graft.undo.ungraft import ungraft
from regraft.stages.backup.restoring import restore_everything
from regraft.stages.destinations.settings import PublishSettings
from tests.support.models import snapshot, weights

logging.getLogger("regraft").addHandler(logging.NullHandler())


def rounded(tensors):
    """A tensor that holds NaN or infinity is not rounded."""
    wide = {name for name, each in tensors.items() if each.dtype == torch.float32 and each.isfinite().all()}
    return {name: each.bfloat16() if name in wide else each for name, each in tensors.items()}


def are_same(first, second):
    """Bit for bit, so that NaN is itself and −0 is not 0."""

    def bits(tensors):
        return {
            name: (each.dtype, each.shape, each.contiguous().flatten().view(torch.uint8).numpy().tobytes())
            for name, each in tensors.items()
        }

    return bits(first) == bits(second)


@contextmanager
def restored(backup, published=None):
    """A new machine's ROOT, with all that the backup gives. What fails to arrive shows when it is looked for."""
    with tempfile.TemporaryDirectory() as scratch:
        with suppress(RegraftError):
            restore_everything(Path(scratch), PublishSettings(backup=backup, to=published))
        yield Path(scratch)


@dataclass(eq=False)
class Save:
    """What a trainer wrote under that name: a folder of files, or Lightning's one file."""

    name: str
    files: dict[str, bytes]
    may_be_rounded: bool = False  # The user has asked for `retention.undo: rounded`.
    _proved_with: object = None

    @classmethod
    def of(cls, path, **options):
        if path.is_file():
            return cls(path.stem, {path.name: path.read_bytes()}, **options)
        return cls(path.name, {name: each for name, each in snapshot(path).items() if "/" not in name}, **options)

    @property
    def weights_file(self):
        return "model.safetensors" if "model.safetensors" in self.files else f"{self.name}.ckpt"

    def folder_in(self, root):
        return root if self.weights_file.endswith(".ckpt") else root / self.name

    def has_weights(self, root):
        return self._holds(root, self.weights_file)

    def is_whole(self, root):
        return all(self._holds(root, name) for name in self.files)

    def can_be_had_back(self, root, out=None):
        """`out` is the folder of the grafts, if that is not `root`."""
        homes = [each for top in {root, out or root} for each in (top, *top.glob("set-aside/*"))]
        if any(map(self.has_weights, homes)):
            return True
        places = [path for home in homes for path in (home / self.name, *home.glob(f"{self.name}.*"))]
        files = [path for top in (*places, (out or root) / "undo-inputs") for path in sorted(top.rglob("*"))]
        state = [(path, os.lstat(path).st_ctime_ns) for path in files if path.is_file()], self.may_be_rounded
        is_independent = any(path.name == "regraft-input.json" for path in files)
        if state != self._proved_with or not is_independent:
            grafts = [each for place in places if place.is_dir() for each in (place, *place.glob("residued.old-*"))]
            if not any(map(self._comes_back, grafts)):
                return False
        self._proved_with = state
        return True

    def _comes_back(self, graft):
        raw = self.files[self.weights_file]
        saved = torch.load(io.BytesIO(raw))["state_dict"] if self.weights_file.endswith(".ckpt") else load(raw)
        with tempfile.TemporaryDirectory() as scratch:
            try:
                ungraft(graft, out := Path(scratch, "out"), {}, None, False, None)
            except RegraftError:
                return False
            return any(are_same(weights(out), each) for each in [saved, *[rounded(saved)] * self.may_be_rounded])

    def _holds(self, root, name):
        return (path := self.folder_in(root) / name).is_file() and path.read_bytes() == self.files[name]

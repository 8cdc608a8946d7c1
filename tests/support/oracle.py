"""What must hold after any fault, and anything that a user does: every checkpoint's weights can be had back, and one
resume point is good. It asks the product only to `ungraft`, and compares with what was saved."""

import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load

from regraft import RegraftError
from regraft.graft.undo.ungraft import ungraft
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


@dataclass(eq=False)
class Save:
    """What a trainer wrote into a folder of that name."""

    name: str
    files: dict[str, bytes]
    may_be_rounded: bool = True
    _proved_with: object = None

    @classmethod
    def of(cls, folder, **options):
        return cls(folder.name, {name: each for name, each in snapshot(folder).items() if "/" not in name}, **options)

    def has_weights(self, root):
        return self._holds(root, "model.safetensors")

    def is_whole(self, root):
        return all(self._holds(root, name) for name in self.files)

    def can_be_had_back(self, root, inputs=({},)):
        """`inputs` are the flags to try, one after the other."""
        if self.has_weights(root):
            return True
        folder = root / self.name
        found = [(path, os.lstat(path)) for path in sorted(folder.rglob("*"))]
        state = [(path, status.st_ino, status.st_ctime_ns) for path, status in found], inputs, self.may_be_rounded
        if state != self._proved_with:
            grafts = [folder, *folder.glob("residued.old-*")]
            if not any(self._comes_back(graft, given) for graft in grafts for given in inputs):
                return False
        self._proved_with = state
        return True

    def _comes_back(self, graft, given):
        saved = load(self.files["model.safetensors"])
        with tempfile.TemporaryDirectory() as scratch:
            try:
                ungraft(graft, out := Path(scratch, "out"), given, None, False, None)
            except RegraftError:
                return False
            return any(are_same(weights(out), each) for each in [saved, *[rounded(saved)] * self.may_be_rounded])

    def _holds(self, root, name):
        return (path := root / self.name / name).is_file() and path.read_bytes() == self.files[name]

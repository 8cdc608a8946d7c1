"""Tensors for a LoRA adapter's update of a weight, and for the updated weight, computed a few rows at a time."""

import torch

from regraft.checkpoints.weights.dtypes import F32
from regraft.checkpoints.weights.tensors import Tensor

# The same rows are always multiplied together, whichever are asked for, because a product's last bit depends on its
# blocking.
_TILE_ROWS = 64


def floats(tensor: Tensor, start: int, count: int) -> torch.Tensor:
    return torch.frombuffer(tensor.read(start, count), dtype=getattr(torch, tensor.dtype.torch_name)).float()


class LowRank(Tensor):
    """A LoRA adapter's update of one weight, `scale * left @ right`, as a tensor that is computed when it is read.

    It is computed in torch, because numpy's product differs from peft's in the last bit.
    """

    def __init__(self, left: Tensor, right: Tensor, scale: float) -> None:
        super().__init__(F32, (left.shape[0], right.shape[1]), left.origin)
        self.left, self.right, self.scale = left, right, scale

    @property
    def rank(self) -> int:
        return self.right.shape[0]

    def read_into(self, start: int, buffer: memoryview) -> None:
        out, (rank, width) = torch.frombuffer(buffer, dtype=torch.float32), self.right.shape
        right, tile = floats(self.right, 0, self.right.count).reshape(rank, width), _TILE_ROWS * width
        for first in range(start - start % tile, start + len(out), tile):
            rows = min(tile, self.count - first) // width
            left = floats(self.left, first // width * rank, rows * rank).reshape(rows, rank)
            product = ((left @ right) * self.scale).ravel()[max(start - first, 0) : start + len(out) - first]
            out[max(first - start, 0) :][: len(product)] = product


class Sum(Tensor):
    """A weight plus its LoRA update."""

    def __init__(self, weight: Tensor, update: Tensor) -> None:
        super().__init__(F32, weight.shape, update.origin)
        self._weight, self._update = weight, update

    def read_into(self, start: int, buffer: memoryview) -> None:
        self._update.read_into(start, buffer)
        out = torch.frombuffer(buffer, dtype=torch.float32)
        out += floats(self._weight, start, len(out))

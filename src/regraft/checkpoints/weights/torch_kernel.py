"""Does a graft's arithmetic in plain torch.

It is the reference that the LLVM kernel must agree with, and the only kernel that runs on a GPU.
"""

from collections.abc import Sequence
from functools import reduce

import torch

from regraft.checkpoints.weights.dtypes import DType
from regraft.checkpoints.weights.recipe import Formula, Span
from regraft.core.errors import UsageError


class TorchKernel:
    def __init__(self, device: str) -> None:
        try:
            self._device = torch.device(device)
            torch.zeros(1, device=self._device).cpu()
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).splitlines()[0]
            raise UsageError(f"torch cannot use the device {device!r} ({cause}). Choose another device.") from None

    def __call__(self, span: Span, inputs: Sequence[memoryview], dtype: DType, out: memoryview) -> bool:
        a, *others = values = [
            _as_tensor(buffer, tensor.dtype).to(self._device).float()
            for buffer, tensor in zip(inputs, span.inputs, strict=True)
        ]
        match span.formula, others:
            case Formula.ADD, [b]:
                a = a + span.scale * b
            case Formula.PAIR, [b, c]:
                a = (a - b) + c
            case Formula.SCALED_PAIR, [b, c]:
                a = (a - b) + (span.scale * c + (1 - span.scale) * b)
            case Formula.BLEND, _:
                changes = (weight * (values[x] if y is None else values[x] - values[y]) for weight, x, y in span.terms)
                a = a + reduce(torch.add, changes)
        rounded = a.to(getattr(torch, dtype.torch_name))
        _as_tensor(out, dtype).copy_(rounded)
        return bool(rounded.isfinite().all())


def _as_tensor(buffer: memoryview, dtype: DType) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=getattr(torch, dtype.torch_name))

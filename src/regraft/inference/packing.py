"""Makes a model's matrix products several times faster on a CPU with bf16 instructions, while it writes replies.

Left to itself, torch lays each weight out for the processor anew at every product, which for a few dozen tokens costs
as much as the arithmetic. Here a bf16 copy is laid out once, with the operators that `torch.compile` uses for that.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from regraft.core.hardware.cpu import has_fast_bf16
from regraft.core.hardware.memory import memory_limit

_SMALLEST = 1 << 16  # A weight with fewer values gains nothing.
_USUAL_ROWS = 64

Product = Callable[[torch.Tensor], torch.Tensor]


def packed_products(model: Any) -> dict[Any, Product]:
    """Returns a faster `forward` for each large linear layer. There are none if the machine or its memory forbids."""
    if model.device.type != "cpu" or not (has_fast_bf16() and torch.backends.mkldnn.is_available()):  # type: ignore[no-untyped-call]
        return {}
    layers = [
        layer for layer in model.modules() if type(layer) is torch.nn.Linear and layer.weight.numel() >= _SMALLEST
    ]
    free = min(psutil.virtual_memory().available, memory_limit() - psutil.Process().memory_info().rss)
    if 2 * sum(layer.weight.numel() for layer in layers) > free / 2:
        return {}
    return {layer: _product(layer) for layer in layers}


def _product(layer: Any) -> Product:
    weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach().bfloat16(), _USUAL_ROWS)
    bias = None if layer.bias is None else layer.bias.detach().bfloat16()
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda rows: multiply(rows.bfloat16(), weight, bias, "none", [], "").to(rows.dtype)


@contextmanager
def using(products: dict[Any, Product]) -> Iterator[None]:
    """Makes the layers use these products. Afterwards they compute in their own dtype again, as a loss needs."""
    for layer, product in products.items():
        layer.forward = product
    try:
        yield
    finally:
        for layer in products:
            vars(layer).pop("forward", None)

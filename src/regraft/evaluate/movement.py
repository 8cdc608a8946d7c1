"""How far training, and the residual, moved each layer: from a sample of each tensor, against the layer's own size."""

import math
import re
from collections import defaultdict

from regraft.graft.plan import Plan
from regraft.weights.recipe import Formula
from regraft.weights.samples import sample

_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.(\d+)\.")
_WINDOW = 1024


def movement(plan: Plan) -> dict[str, dict[str, float]]:
    """Training's share needs the base's values, which a stored residual does not have."""
    squares: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for tensor in plan.tensors:
        found, span = _LAYER.search(tensor.name), tensor.spans[0]
        if not found or len(tensor.shape) < 2 or span.formula is Formula.COPY or "vision" in tensor.name:
            continue
        ours, *operands = (sample(each, span.stop, _WINDOW) for each in span.inputs)
        if span.formula is Formula.ADD:
            lengths = {"size": math.hypot(*ours), "residual": math.hypot(*operands[0])}
        else:
            base, instruct = operands
            lengths = {
                "size": math.hypot(*base),
                "training": math.dist(ours, base),
                "residual": math.dist(instruct, base),
            }
        for cause, length in lengths.items():
            squares[cause][int(found[1])] += length**2 * span.stop / max(len(ours), 1)
    sizes = squares.pop("size", {})
    return {
        cause: {str(layer): math.sqrt(each[layer] / sizes[layer]) for layer in sorted(each) if sizes[layer]}
        for cause, each in squares.items()
    }

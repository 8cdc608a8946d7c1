"""Measures how far training and the residual each moved every layer, from a sample of each tensor."""

import math
import re
from collections import defaultdict

from regraft.checkpoints.weights.samples import sample
from regraft.graft.names import is_vocabulary
from regraft.graft.plan import Plan

_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.(\d+)\.")
_WINDOW = 1024


def movement(plan: Plan) -> dict[str, dict[str, float]]:
    """Returns each layer's movement as a share of the layer's own norm, by cause and then by layer.

    The cause `training` is left out if there is only a stored residual, because it needs the base's values.
    """
    squares: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    grafted, operands = {*plan.report.grafted}, plan.lineup.operands
    for name, tensor in plan.lineup.target.items():
        found = _LAYER.search(name)
        if not found or len(tensor.shape) < 2 or name not in grafted or is_vocabulary(name) or "vision" in name:
            continue
        ours, theirs = sample(tensor, tensor.count, _WINDOW), {}
        for role in ("residual", "base", "instruct"):
            if name in operands.get(role, {}):
                theirs[role] = sample(operands[role][name], tensor.count, _WINDOW)
        lengths = {"size": math.hypot(*theirs.get("base", ours))}
        if "base" in theirs:
            lengths["training"] = math.dist(ours, theirs["base"])
        if "residual" in theirs:
            lengths["residual"] = math.hypot(*theirs["residual"])
        else:
            lengths["residual"] = math.dist(theirs["instruct"], theirs["base"])
        for cause, length in lengths.items():
            squares[cause][int(found[1])] += length**2 * tensor.count / max(len(ours), 1)
    sizes = squares.pop("size", {})
    return {
        cause: {str(layer): math.sqrt(by_layer[layer] / sizes[layer]) for layer in sorted(by_layer) if sizes[layer]}
        for cause, by_layer in squares.items()
    }

"""Decides where each row of a graft's embedding or head comes from.

The checkpoint, the base model and the instruct model can have vocabularies of different sizes.
"""

from collections.abc import Collection
from itertools import pairwise
from typing import Literal, NamedTuple

Origin = Literal["grafted", "checkpoint", "instruct"]


class Rows(NamedTuple):
    """A range of rows of a graft's embedding or head, which are all grafted, or all copied from the same model."""

    start: int
    stop: int
    origin: Origin


def plan_rows(
    checkpoint: int,
    base: int,
    instruct: int,
    *,
    grow: bool,
    shared: Origin,
    checkpoint_only: Collection[int],
    take_instruct: Collection[int],
) -> list[Rows]:
    """Returns where each range of rows of a graft's embedding or head comes from, given each model's number of rows.

    `shared` is where the rows come from that all three models have. With `grow`, the graft also gets the rows that only
    the instruct model has.
    """

    def origin(row: int) -> Origin:
        if row >= instruct:
            return "checkpoint"
        if row >= checkpoint or row in take_instruct:
            return "instruct"
        # A token that the user added may sit in a row that is only padding in the instruct model.
        if row in checkpoint_only and (row >= base or shared == "instruct"):
            return "checkpoint"
        return shared if row < base else "instruct"

    total = max(checkpoint, instruct) if grow else checkpoint
    singles = (edge for row in (*checkpoint_only, *take_instruct) for edge in (row, row + 1))
    edges = sorted({0, *(min(edge, total) for edge in (checkpoint, base, instruct, total, *singles))})
    runs: list[Rows] = []
    for start, stop in pairwise(edges):
        if runs and runs[-1].origin == origin(start):
            start = runs.pop().start
        runs.append(Rows(start, stop, origin(start)))
    return runs


def describe_rows(runs: list[Rows]) -> str:
    labels = {"grafted": "grafted", "checkpoint": "kept", "instruct": "from the instruct model"}
    totals = {label: sum(run.stop - run.start for run in runs if run.origin == key) for key, label in labels.items()}
    return ", ".join(f"{count} rows {label}" for label, count in totals.items() if count)

"""The stages in their order, and what comes before each."""

from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter

from regraft.run.stage import Stage


class Graph:
    """The order of the stages. For each stage, `follows` has those directly before it, and `upstream` all before it."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.follows = {
            stage: [other for other in stages if type(other) in stage.after or type(stage) in other.before]
            for stage in stages
        }
        self._order = list(TopologicalSorter(self.follows).static_order())
        self.upstream: dict[Stage, set[Stage]] = {}
        for stage in self._order:
            self.upstream[stage] = {far for near in self.follows[stage] for far in (near, *self.upstream[near])}

    def __iter__(self) -> Iterator[Stage]:
        return iter(self._order)

    def __reversed__(self) -> Iterator[Stage]:
        return reversed(self._order)

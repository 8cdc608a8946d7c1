"""Limits how many actions run at once."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from regraft.run.context import RunContext
from regraft.run.stage import Action, ActionId, Stage


def places(stage: Stage, context: RunContext) -> dict[str, int]:
    """Returns each kind of place that one of this stage's actions needs, with the number of such places.

    All stages share the one place for a whole model. On the disk and on the network each stage has places of its own,
    so that stages overlap.
    """
    nodes = context.nodes.size if context.nodes and stage.runs_on_nodes else 1
    counts = {"disk": context.merge.parallel * nodes, "network": 1, "model": 1}
    return {slot if slot == "model" else f"{slot} {stage.name}": counts[slot] for slot in sorted(stage.slots(context))}


class Slots:
    """Hands out the places.

    An action holds its place for one attempt only, so that waiting to retry delays no other.
    """

    def __init__(self, context: RunContext, freed: threading.Event) -> None:
        self.resting: set[ActionId] = set()
        self._context, self._freed = context, freed
        self._semaphores: dict[str, threading.Semaphore] = {}

    @contextmanager
    def taking(self, action: Action) -> Iterator[None]:
        self.resting.discard(action.id)
        try:
            with ExitStack() as stack:
                for key, count in places(action.stage, self._context).items():
                    stack.enter_context(self._semaphores.setdefault(key, threading.Semaphore(count)))
                yield
        except BaseException:
            self.resting.add(action.id)
            self._freed.set()
            raise

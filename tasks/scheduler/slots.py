"""Limits how many of the stages' actions run at once."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from regraft.run.context import RunContext
from regraft.run.stage import Action, ActionId, Stage


def places(stage: Stage, context: RunContext) -> dict[str, int]:
    """Returns the slots that one action of this stage needs, each with how many actions may hold it at once.

    All stages share a single slot for loading a model. Each stage has its own disk and network slots, so that different
    stages can work at the same time.
    """
    nodes = context.nodes.size if context.nodes and stage.runs_on_nodes else 1
    counts = {"disk": context.merge.parallel * nodes, "network": 1, "model": 1}
    return {slot if slot == "model" else f"{slot} {stage.name}": counts[slot] for slot in sorted(stage.slots(context))}


class Slots:
    """Makes each action wait for a free slot for the disk, the network or a loaded model.

    An action holds its slot for one attempt only, so that waiting to retry delays no other action.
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

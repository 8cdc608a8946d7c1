"""The stage that checks, once in each flow run, that earlier uploads are still there."""

from collections.abc import Iterator
from functools import partial

from regraft.core.process.pool import Progress
from regraft.run.context import RunContext
from regraft.run.stage import Action, Snapshot, Stage
from regraft.stages.destinations.settings import publish_settings


class Audit(Stage):
    """The stage that has every other stage check that its uploads are still there. Missing ones are then sent again."""

    name = "check"
    slot = "network"
    subject = "the check of {}"

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        if publish_settings(snapshot.context.stages).destinations:
            yield Action(self, "the copies", once=True)

    def run(self, context: RunContext, action: Action, progress: Progress) -> None:
        context.pool.call(action.name, partial(context.stages.check_copies, context.root), may_restart=False)

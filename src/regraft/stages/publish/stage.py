"""Uploads a graft."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from regraft.checkpoints.layouts.places import export_of
from regraft.core.process.pool import Progress
from regraft.run.context import RunContext
from regraft.run.exporting import unexported
from regraft.run.markers import Markers
from regraft.run.retention.settings import RetentionSettings
from regraft.run.scan import CheckpointStatus, scores_by_name
from regraft.run.scores import best_of
from regraft.run.stage import Action, Done, Snapshot, Stage
from regraft.run.uploads import Uploads
from regraft.stages.destinations.transfer import MismatchError
from regraft.stages.export.writing import verify_export
from regraft.stages.graft.verify import verify
from regraft.stages.publish import sending as grafts


class Publish(Stage):
    name = "publish"
    slot = "network"
    subject = "the upload of {}"

    def begin(self, context: RunContext) -> None:
        settings = context.publish
        Uploads(context.root).expect(
            settings.to, settings.grafts, settings.backup, only_these=context.mode == "training"
        )

    def look(self, snapshot: Snapshot) -> dict[str, CheckpointStatus]:
        context = snapshot.context
        unpublished = Uploads(context.root).unpublished([*snapshot.models]) if context.publish.to else []
        if context.publish.to and context.publish.grafts == "best":
            unpublished = unpublished or _superseded_best(snapshot)
        waiting = {each.name for each in unexported(Markers(context.root), [*snapshot.models])} if unpublished else ()
        # Its export's verdict is still to come, also in a command that exports nothing.
        return {each.name: replace(each, awaits_scores=True) if each.name in waiting else each for each in unpublished}

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        only_the_best = snapshot.context.publish.grafts == "best"
        for name, status in self.found(snapshot).items():
            never = math.inf if status.awaits_scores else 0  # Also in a command that gives no verdict itself.
            yield Action(
                self, name, status, status.facts.graft.written_ns, grafts.LOCK, last=only_the_best, not_before=never
            )

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done:
        status = action.status
        assert status
        call = partial(grafts.publish_graft, context.sender, replace(status, checkpoint=status.checkpoint.reload()))
        try:
            url = context.pool.call(status.name, call, may_restart=False)
        except MismatchError:
            verify(context, status)  # The fault may be on this side, and then the graft is made again.
            if status.export:
                verify_export(export_of(status.graft))
            raise
        return Done(event="graft.published", payload={"url": url}, published=url)

    def holds_from_clean_up(self, retention: RetentionSettings) -> bool:
        return not retention.allow_unpublished


def _superseded_best(snapshot: Snapshot) -> list[CheckpointStatus]:
    """Returns the best model if another was published after it: the destination then names that other as the best."""
    markers, best = Markers(snapshot.context.root), best_of(scores_by_name(snapshot.models))
    latest = max((markers.time_ns(each.name, "published") for each in snapshot.models), default=0)
    return [each for each in snapshot.models if each.name == best and markers.time_ns(each.name, "published") < latest]

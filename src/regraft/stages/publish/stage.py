"""The stage that uploads each graft that has passed the quality gate, or only the best graft."""

import json
import math
from collections.abc import Iterator, Mapping, Set
from functools import partial
from pathlib import Path

from regraft.checkpoints.layouts.places import variants_of
from regraft.core.errors import explaining_os_errors
from regraft.core.findings import Finding
from regraft.core.keys import literal_key
from regraft.core.process.pool import Progress
from regraft.graft.manifest import MANIFEST
from regraft.graft.public import files_published_differently
from regraft.run.context import RunContext
from regraft.run.keeping import HeldBackError, Run, Stages
from regraft.run.model import Model, scores_by_name
from regraft.run.reading_back import read_back_in
from regraft.run.scores import best_of
from regraft.run.stage import Action, Done, Outlook, Section, Snapshot, Stage
from regraft.run.tuned import scan_models
from regraft.run.variants import verify_variants
from regraft.stages.destinations.owner import Sender
from regraft.stages.destinations.receipts import (
    Receipts,
    claims_of_published,
    destinations_of,
    expect,
    forget_false_claims,
)
from regraft.stages.destinations.settings import PublishSettings, publish_settings
from regraft.stages.destinations.survival import survives
from regraft.stages.destinations.transfer import MismatchError
from regraft.stages.publish import sending


class Publish(Stage):
    name = "publish"
    section = Section("publish", PublishSettings, is_always_on=True)
    slot = "network"
    subject = "the upload of {}"
    waiver = "allow_unpublished"

    def check(self, context: RunContext, outlook: Outlook) -> Iterator[Finding]:
        settings = publish_settings(context.stages)
        if settings.to and settings.to != settings.backup:  # Else the backup's check covers the same place.
            Sender(context.root, settings, outlook.fingerprint()).check(settings.to, outlook.restart)
            yield Finding("ok", "publish", f"{settings.to} can be written.")

    def describe(self, context: RunContext) -> str | None:
        given = publish_settings(context.stages).model_dump(exclude_defaults=True)
        return f"publish: {json.dumps(given)}" if given else None

    def begin(self, context: RunContext) -> None:
        """Stores in the run's record where grafts are published, so that later commands wait for the uploads too.

        If `publish.to` is unset, `regraft merge` leaves the stored destination in force, and a run that trains clears
        it.
        """
        settings = publish_settings(context.stages)
        if settings.to or context.mode == "training":
            expect(context.root, to=literal_key(settings.to) if settings.to else "", grafts=settings.grafts)

    def look(self, snapshot: Snapshot) -> dict[str, bool]:
        """Returns the names of the models to publish, each with whether it still awaits the quality gate."""
        context = snapshot.context
        if not (settings := publish_settings(context.stages)).to:
            return {}
        due = Receipts(context.root).unpublished(snapshot.run.models)
        if settings.grafts == "best":
            due = due or _superseded_best(snapshot.run)
        undecided = context.stages.before_the_gate(snapshot.run) if due else set()
        return {model.name: model.name in undecided for model in due}

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        only_the_best, due = publish_settings(snapshot.context.stages).grafts == "best", self.found(snapshot)
        for name, is_undecided in due.items():
            model = snapshot.model(name)
            not_before = math.inf if is_undecided else 0  # This also binds a command that gives no verdict itself.
            written = model.graft_facts.written_ns
            yield Action(self, name, model, written, sending.LOCK, last=only_the_best, not_before=not_before)

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done:
        model = action.model
        assert model
        call = partial(sending.publish_graft, Sender.of(context), model.for_a_child())
        try:
            url = context.pool.call(model.name, call, may_restart=False)
        except MismatchError:
            read_back_in(context, model.name)  # The fault may be on this side, and then the graft is made again.
            if model.variants:
                verify_variants(variants_of(model.graft))
            raise
        return Done(event="graft.published", payload={"url": url}, note=url)

    def summary(self, context: RunContext, done: Mapping[str, Done]) -> str | None:
        return f"it published {len(done)} to {publish_settings(context.stages).to}" if done else None

    def holds(self, run: Run) -> dict[str, str]:
        unpublished = Receipts(run.root).unpublished(run.models)
        return {model.name: "its graft is not published yet" for model in unpublished}

    def facts(self, run: Run, model: Model) -> dict[str, str | None]:
        receipt = Receipts(run.root, [model], run.record).published(model)
        return {"published": receipt.place if receipt else None}

    def has_copies(self, root: Path) -> bool:
        return bool(destinations_of(root).to)

    def check_copies(self, root: Path, stages: Stages) -> None:
        with explaining_os_errors(root):
            claims = list(claims_of_published(root, scan_models(root, None)))
        forget_false_claims(root, claims)

    def copied_files(self, run: Run, stages: Stages, at_stake: Set[Path]) -> set[Path]:
        receipts, copied = Receipts.of(run), set[Path]()
        for model in run.models:
            receipt = receipts.published(model)
            if not (receipt and model.manifest and model.graft / MANIFEST in at_stake):
                continue
            if not survives(receipt.url, publish_settings(stages)):
                continue
            if not sending.has_intact_copy(model, receipt):
                receipts.forget_published(model.name)
                raise HeldBackError(
                    f"the copy of {model.name}'s graft at {receipt.url} has changed. Run the same command again"
                )
            only_here = {*model.graft_facts.edited, *files_published_differently(model.graft, model.manifest)}
            copied |= {model.graft / name for name in model.manifest.files.keys() - only_here}
            if model.variants:
                copied |= {variants_of(model.graft) / name for name in model.variants.files}
        return copied


def _superseded_best(run: Run) -> list[Model]:
    """Returns the run's best model, in a list, if it must be published again.

    That is so if another model was published after it, because the destination then names that one as the best.
    """
    best, on_disk = best_of(scores_by_name(run.models)), {model.name for model in run.models}
    latest = next((name for name in reversed(destinations_of(run.root).published) if name in on_disk), best)
    return [model for model in run.models if model.name == best != latest]

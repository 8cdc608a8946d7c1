"""The stage that reads each graft back from the disk."""

from collections.abc import Iterator
from dataclasses import replace

from regraft.core.process.pool import Progress
from regraft.graft.manifest import Manifest
from regraft.run.context import RunContext
from regraft.run.model import Model
from regraft.run.reading_back import read_back_in
from regraft.run.stage import Action, Done, Snapshot, Stage


class Verify(Stage):
    name = "verify"
    slot = "disk"
    unfinished = "is not read back yet"
    failure_event = "graft.failed"
    runs_on_nodes = True

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        for model in snapshot.models if snapshot.spec else ():
            if model.awaits_read_back:
                name, is_new = model.name, model.name in snapshot.awaited and model is not snapshot.tuned
                yield Action(self, name, model, model.graft_facts.written_ns, name, is_new=is_new)

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done:
        model = action.model
        assert model
        assert model.manifest
        read_back_in(context, model.name)
        return replace(grafted(model, model.manifest) if action.is_new else Done(), line=f"{model.name} is verified")


def grafted(model: Model, manifest: Manifest) -> Done:
    """Returns the outcome that tells Prefect that a checkpoint has a new, verified graft."""
    return Done(event="checkpoint.grafted", payload={"graft": str(model.graft), "warnings": manifest.report.warnings})

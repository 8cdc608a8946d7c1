"""Reads a graft back from the disk."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from regraft.core.process.pool import Progress
from regraft.graft.manifest import Manifest
from regraft.run.context import RunContext
from regraft.run.scan import CheckpointStatus
from regraft.run.stage import Action, Done, Snapshot, Stage
from regraft.stages.graft.grafting import read_back


class Verify(Stage):
    name = "verify"
    slot = "disk"
    unfinished = "is not read back yet"
    failure_event = "graft.failed"
    runs_on_nodes = True

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        for status in snapshot.models if snapshot.spec else ():
            if status.awaits_read_back:
                name, is_new = status.name, status.name in snapshot.awaited and status is not snapshot.tuned
                yield Action(self, name, status, status.facts.graft.written_ns, name, is_new=is_new)

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done:
        status = action.status
        assert status
        assert status.manifest
        verify(context, status)
        return replace(grafted(status, status.manifest) if action.is_new else Done(), line=f"{status.name} is verified")


def verify(context: RunContext, status: CheckpointStatus) -> None:
    call, pool = partial(read_back, context.root, status.name), context.pool
    if context.nodes or pool.beside_trainer.is_set():  # Only a process of its own can have a lower priority.
        pool.call(status.name, call, nodes=context.nodes)
    else:
        pool.call_here(call, lambda done, total: None)


def grafted(status: CheckpointStatus, manifest: Manifest) -> Done:
    return Done(event="checkpoint.grafted", payload={"graft": str(status.graft), "warnings": manifest.report.warnings})

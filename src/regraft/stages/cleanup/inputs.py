"""The stage that copies a local base, instruct model or residual into ROOT, if an undo record needs it.

Release 0.1 wrote undo records without making such copies.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from regraft.core.errors import explaining_os_errors
from regraft.core.formatting import few
from regraft.core.process.pool import Progress
from regraft.graft.undo.cleaned import find_cleaned
from regraft.graft.undo.inputs import copies_in, without_a_copy
from regraft.run.context import RunContext
from regraft.run.locks import lock_in
from regraft.run.stage import Action, Done, Snapshot, Stage

log = logging.getLogger(__name__)


class KeepInputs(Stage):
    name = "keep the inputs of"
    slot = "disk"
    subject = "the copy of the inputs of {}"

    def look(self, snapshot: Snapshot) -> dict[str, list[str]]:
        """Returns, for each undo record, the inputs of which ROOT has no copy."""
        copies, lacking = copies_in(snapshot.context.root), {}
        for name, status in snapshot.checkpoints.items():
            if status.undo and (record := status.graft_facts.undo_record):
                lacking[name] = [needed.location for needed in without_a_copy(record.inputs, copies).values()]
        return {name: locations for name, locations in lacking.items() if locations}

    def todo(self, snapshot: Snapshot) -> Iterator[Action]:
        for name in self.found(snapshot):
            yield Action(self, name, snapshot.checkpoints[name], lock=name, once=True)

    def run(self, context: RunContext, action: Action, progress: Progress) -> Done | None:
        assert action.model
        given = context.residual_source.pinned() if context.residual_source else {}
        call = partial(_keep, context.root, action.name, action.model.graft, given)
        return Done() if context.pool.call(action.name, call) else None

    def finish(self, snapshot: Snapshot) -> None:
        if lacking := self.found(snapshot):
            log.warning(
                "%s cannot be ungrafted: the undo needs %s, which has changed or gone. Put it back, or name a copy of "
                "it as an input, and run `regraft merge` again. regraft then keeps a copy of its own",
                few(lacking),
                few(dict.fromkeys(location for locations in lacking.values() for location in locations)),
            )


def _keep(root: Path, name: str, graft: Path, given: dict[str, str]) -> bool:
    from regraft.graft.undo.recording import keep_inputs_of  # It imports numpy.

    with explaining_os_errors(graft), lock_in(root, name, graft):
        cleaned = find_cleaned(str(root / name), graft, None)
        return cleaned is not None and keep_inputs_of(root, replace(cleaned, given=given))

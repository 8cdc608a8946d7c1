"""Reads each checkpoint under ROOT into a model, with its facts, its record and its state."""

import os
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.checkpoints.layouts.unreadable import UnreadableCheckpoint
from regraft.core.errors import explained
from regraft.graft.undo.record import records_of
from regraft.run.classify import classify
from regraft.run.facts import Facts, read_facts
from regraft.run.marks import Marks
from regraft.run.model import CheckpointModel
from regraft.run.record import record_of
from regraft.run.spec import GraftSpec


def scan(root: Path, spec: GraftSpec | None) -> list[CheckpointModel]:
    """Returns the run's checkpoints, oldest first. With no `spec`, a graft counts whatever it was made with."""
    marks, checkpoints = Marks(root), find_checkpoints(root)
    last_step = max((checkpoint.step or 0 for checkpoint in checkpoints), default=0)
    models = []
    for checkpoint in checkpoints:
        has_later_step = checkpoint.step is not None and checkpoint.step < last_step
        try:
            model = scan_one(checkpoint, marks, spec, has_later_step=has_later_step)
            if model.graft_facts.exists or os.path.lexists(checkpoint.path) or records_of(checkpoint.graft):
                models.append(model)
        except FileNotFoundError:  # The checkpoint was removed while it was read.
            continue
        except OSError as error:
            facts = Facts("", unreadable=str(explained(error, checkpoint.path)))
            stand_in = UnreadableCheckpoint(checkpoint.path, checkpoint.step)
            stand_in.name, stand_in.root, stand_in.graft = checkpoint.name, root, checkpoint.graft
            models.append(CheckpointModel(**vars(classify(facts, spec)), checkpoint=stand_in, facts=facts))
    return models


def scan_one(
    checkpoint: Checkpoint, marks: Marks, spec: GraftSpec | None, *, has_later_step: bool = False
) -> CheckpointModel:
    record = record_of(marks.root, checkpoint.name, marks)
    facts = read_facts(checkpoint, marks, record)
    verdict = classify(facts, spec, has_later_step=has_later_step)
    return CheckpointModel(
        **vars(verdict), record=record, checkpoint=checkpoint, facts=facts, has_later_step=has_later_step
    )

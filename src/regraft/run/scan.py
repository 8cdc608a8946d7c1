"""Each checkpoint under ROOT, with its facts and its state."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.checkpoints.layouts.unreadable import UnreadableCheckpoint
from regraft.core.errors import explained
from regraft.graft.manifest import Manifest
from regraft.graft.undo.record import record_folder, records_of
from regraft.run.classify import State, Verdict, classify
from regraft.run.exports import Export
from regraft.run.facts import Facts, read_facts
from regraft.run.markers import Markers
from regraft.run.scores import Scores
from regraft.run.spec import GraftSpec


@dataclass(frozen=True, kw_only=True)
class CheckpointStatus(Verdict):
    checkpoint: Checkpoint
    facts: Facts
    has_successor: bool = False

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def manifest(self) -> Manifest | None:
        return self.facts.graft.manifest

    @property
    def fingerprint(self) -> str:
        return self.facts.fingerprint

    @property
    def label(self) -> str:
        if self.scores and self.scores.gate_failures:
            return "gated"
        is_export = self.state is State.GRAFTED and self.manifest and self.manifest.kind == "export"
        return "exported" if is_export else self.state.value

    @property
    def graft(self) -> Path:
        return self.checkpoint.graft

    @property
    def export(self) -> Export | None:
        return self.facts.graft.own_export

    @property
    def weights_key(self) -> str | None:
        """The fingerprint of its weights as they were saved, if they can be read: its own, or through its record."""
        if self.undo and self.facts.graft.record:
            return self.facts.graft.record.checkpoint
        is_whole = self.state is State.PRUNED and self.facts.saved and not self.facts.why_incomplete
        return self.fingerprint if is_whole or self.state in (State.PENDING, State.GRAFTED) else None

    @property
    def undo(self) -> Path | None:
        """The folder of its undo record, once that is what stands for its weights."""
        graft = self.facts.graft
        is_in_force = self.state is State.FINAL and graft.record and not graft.record_flaw
        return record_folder(self.graft, graft.manifest) if graft.manifest and is_in_force else None


def scan(root: Path, spec: GraftSpec | None) -> list[CheckpointStatus]:
    """Oldest first."""
    markers, checkpoints = Markers(root), find_checkpoints(root)
    last_step = max((checkpoint.step or 0 for checkpoint in checkpoints), default=0)
    statuses = []
    for checkpoint in checkpoints:
        has_successor = checkpoint.step is not None and checkpoint.step < last_step
        try:
            status = scan_one(checkpoint, markers, spec, has_successor=has_successor)
            if status.facts.graft.exists or os.path.lexists(checkpoint.path) or records_of(checkpoint.graft):
                statuses.append(status)
        except OSError as error:
            if not isinstance(error, FileNotFoundError):  # Else it was removed while we looked.
                facts = Facts("", unreadable=str(explained(error, checkpoint.path)))
                stand_in = UnreadableCheckpoint(checkpoint.path, checkpoint.step)
                stand_in.name, stand_in.root, stand_in.graft = checkpoint.name, root, checkpoint.graft
                statuses.append(CheckpointStatus(**vars(classify(facts, spec)), checkpoint=stand_in, facts=facts))
    return statuses


def scan_one(
    checkpoint: Checkpoint, markers: Markers, spec: GraftSpec | None, *, has_successor: bool = False
) -> CheckpointStatus:
    facts = read_facts(checkpoint, markers)
    verdict = classify(facts, spec, has_successor=has_successor)
    return CheckpointStatus(**vars(verdict), checkpoint=checkpoint, facts=facts, has_successor=has_successor)


def scores_by_name(statuses: Iterable[CheckpointStatus]) -> dict[str, Scores]:
    return {status.name: status.scores for status in statuses if status.scores}

"""Each checkpoint under ROOT, with its facts and its state."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from regraft.checkpoints.checkpoint import Checkpoint
from regraft.checkpoints.discovery import find_checkpoints
from regraft.checkpoints.model_files import GRAFT_FOLDER
from regraft.graft.manifest import Manifest
from regraft.graft.undo.record import record_folder
from regraft.root.classify import State, Verdict, classify
from regraft.root.facts import Facts, read_facts
from regraft.root.journal import Journal
from regraft.root.scores import Scorecard
from regraft.root.wanted import Wanted


@dataclass(frozen=True, kw_only=True)
class Entry(Verdict):
    checkpoint: Checkpoint
    facts: Facts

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
        if self.card and self.card.gate_failures:
            return "gated"
        is_export = self.state is State.GRAFTED and self.manifest and self.manifest.kind == "export"
        return "exported" if is_export else self.state.value

    @property
    def graft(self) -> Path:
        return self.checkpoint.path / GRAFT_FOLDER

    @property
    def undo(self) -> Path | None:
        """The folder of its undo record, once that is what stands for its weights."""
        graft = self.facts.graft
        is_in_force = self.state is State.FINAL and graft.record and not graft.record_flaw
        return record_folder(self.checkpoint.path, graft.manifest) if graft.manifest and is_in_force else None


def survey(root: Path, wanted: Wanted | None) -> list[Entry]:
    """Oldest first."""
    journal, checkpoints = Journal(root), find_checkpoints(root)
    last_step = max((checkpoint.step or 0 for checkpoint in checkpoints), default=0)
    entries = []
    for checkpoint in checkpoints:
        with suppress(FileNotFoundError):  # It was removed while we looked.
            has_successor = checkpoint.step is not None and checkpoint.step < last_step
            entries.append(examine(checkpoint, journal, wanted, has_successor=has_successor))
    return entries


def examine(checkpoint: Checkpoint, journal: Journal, wanted: Wanted | None, *, has_successor: bool = False) -> Entry:
    facts = read_facts(checkpoint, journal)
    return Entry(**vars(classify(facts, wanted, has_successor=has_successor)), checkpoint=checkpoint, facts=facts)


def cards_of(entries: list[Entry]) -> dict[str, Scorecard]:
    return {entry.name: entry.card for entry in entries if entry.card}

"""What is to be uploaded, and what has been. It is in the journal, so that every command holds the same files back."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from regraft.checkpoints.checkpoint import Checkpoint
from regraft.graft.undo.record import RECORD
from regraft.keys import literal_key
from regraft.root.classify import State
from regraft.root.journal import RUN, Journal, MarkKind
from regraft.root.scores import best_of, content_key
from regraft.root.survey import Entry, cards_of


class Receipt(NamedTuple):
    """For a copy that was verified."""

    url: str
    folder: str
    seal: str


def files_key(folder: Path, names: Iterable[str]) -> str:
    statuses = ((name, (folder / name).stat()) for name in sorted(names))
    return literal_key([(name, status.st_size, status.st_mtime_ns) for name, status in statuses])


def undo_files(entry: Entry) -> list[str]:
    assert entry.facts.graft.record
    return [*entry.facts.graft.record.files, RECORD]


class Uploads:
    def __init__(self, root: Path, journal: Journal | None = None) -> None:
        self._journal = journal or Journal(root)

    def expect(self, to: str | None, grafts: str, backup: str | None, *, only_these: bool) -> None:
        """Without `only_these`, a destination that is left out stays expected."""
        wishes: dict[MarkKind, str | None] = {
            "publishing": to and f"{literal_key(to)}-{grafts}",
            "backing-up": backup and literal_key(backup),
        }
        for kind, key in wishes.items():
            if (key or only_these) and self._journal.keys(RUN, kind) != {key}:
                self._journal.forget(RUN, kind)
                if key:
                    self._journal.mark(RUN, kind, key)

    def backs_up_to(self, url: str) -> bool:
        return self._wish("backing-up") == literal_key(url)

    def unpublished(self, entries: list[Entry]) -> list[Entry]:
        """The grafts that are still to be published, including those that may yet pass the gate."""
        if not (wish := self._wish("publishing")):
            return []
        best = best_of(cards_of(entries))
        return [
            entry
            for entry in entries
            if entry.state in (State.GRAFTED, State.FINAL)
            and not (entry.card and entry.card.gate_failures)
            and (wish.endswith("-all") or entry.name == best)
            and not self.published(entry)
        ]

    def published(self, entry: Entry) -> Receipt | None:
        is_known = entry.manifest and self._journal.keys(entry.name, "published")
        return self._receipt(entry.name, "published", self._graft_key(entry)) if is_known else None

    def note_published(self, entry: Entry, receipt: Receipt) -> None:
        self._journal.forget(entry.name, "published")
        self._journal.mark(entry.name, "published", self._graft_key(entry), json.dumps(receipt))

    def backed_up(self, checkpoint: Checkpoint) -> Receipt | None:
        if self._journal.keys(checkpoint.name, "backed-up"):
            with suppress(FileNotFoundError):
                key = files_key(checkpoint.path, checkpoint.files)
                return self._receipt(checkpoint.name, "backed-up", f"{self._wish('backing-up')}-{key}")
        return None

    def note_backed_up(self, name: str, key: str, receipt: Receipt) -> None:
        for earlier in self._journal.names("backed-up"):
            self._journal.forget(earlier, "backed-up")
        self._journal.mark(name, "backed-up", f"{literal_key(receipt.url)}-{key}", json.dumps(receipt))

    def undo_backed_up(self, entry: Entry) -> Receipt | None:
        if entry.undo and self._journal.keys(entry.name, "undo-backed-up"):
            with suppress(FileNotFoundError):
                key = files_key(entry.undo, undo_files(entry))
                return self._receipt(entry.name, "undo-backed-up", f"{self._wish('backing-up')}-{key}")
        return None

    def note_undo_backed_up(self, name: str, key: str, receipt: Receipt) -> None:
        self._journal.forget(name, "undo-backed-up")
        self._journal.mark(name, "undo-backed-up", f"{literal_key(receipt.url)}-{key}", json.dumps(receipt))

    def undo_to_back_up(self, entries: list[Entry]) -> list[Entry]:
        return [entry for entry in entries if entry.undo and not self.undo_backed_up(entry)]

    def ahead_of_backup(self, entries: list[Entry], resume: Checkpoint | None) -> list[Entry]:
        """Those after the last that was backed up, through the resume checkpoint."""
        if not (wish := self._wish("backing-up")) or resume is None:
            return []
        ahead: list[Entry] = []
        for entry in entries:
            is_marked = any(key.startswith(wish) for key in self._journal.keys(entry.name, "backed-up"))
            # Another checkpoint may have taken the name of the one that was backed up.
            is_backed_up = is_marked and (not entry.facts.saved or self.backed_up(entry.checkpoint))
            ahead = [] if is_backed_up else [*ahead, entry]
            if entry.name == resume.name:
                break
        return ahead

    def _wish(self, kind: MarkKind) -> str:
        return min(self._journal.keys(RUN, kind), default="")

    def _graft_key(self, entry: Entry) -> str:
        """With the scores', since the model card gives them."""
        assert entry.manifest
        scores = entry.card.measured_with if entry.card else ""
        return f"{self._wish('publishing')}-{content_key(entry.manifest)}-{scores}"

    def _receipt(self, name: str, kind: MarkKind, key: str) -> Receipt | None:
        with suppress(ValueError, TypeError):
            return Receipt(*json.loads(self._journal.text(name, kind, key)))
        return None

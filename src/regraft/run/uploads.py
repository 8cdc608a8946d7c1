"""What is to be uploaded, and what has been. It is in the markers, so that every command holds the same files back."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.weights.blocks import FileRecord
from regraft.core.keys import literal_key
from regraft.graft.manifest import MANIFEST
from regraft.run.classify import State
from regraft.run.markers import RUN, Markers, MarkKind
from regraft.run.scan import CheckpointStatus, scores_by_name
from regraft.run.scores import best_of, content_key

EXPORT_FOLDER = "gguf"


class Receipt(NamedTuple):
    """For a copy that was verified."""

    url: str
    folder: str
    seal: str
    # Of a published graft: the size and hash of each file that was sent with other content than the local one.
    rewritten: Mapping[str, Sequence[Any]] = {}


def files_key(folder: Path, names: Iterable[str]) -> str:
    statuses = ((name, (folder / name).stat()) for name in sorted(names))
    return literal_key([(name, status.st_size, status.st_mtime_ns) for name, status in statuses])


def published_files(status: CheckpointStatus, receipt: Receipt) -> dict[str, FileRecord]:
    """The files of the copy that `receipt` is for, but for its manifest, by their names in the graft's folder there."""
    assert status.manifest
    rewritten = {name: FileRecord(*record) for name, record in receipt.rewritten.items() if name != MANIFEST}
    exported = status.export.files if status.export else {}
    return status.manifest.files | rewritten | {f"{EXPORT_FOLDER}/{name}": record for name, record in exported.items()}


class Uploads:
    def __init__(self, root: Path, markers: Markers | None = None) -> None:
        self._markers = markers or Markers(root)

    def expect(self, to: str | None, grafts: str, backup: str | None, *, only_these: bool) -> None:
        """Without `only_these`, a destination that is left out stays expected."""
        wishes: dict[MarkKind, str | None] = {
            "publishing": to and f"{literal_key(to)}-{grafts}",
            "backing-up": backup and literal_key(backup),
        }
        for kind, key in wishes.items():
            if (key or only_these) and self._markers.keys(RUN, kind) != {key}:
                self._markers.forget(RUN, kind)
                if key:
                    self._markers.mark(RUN, kind, key)

    def backs_up_to(self, url: str) -> bool:
        return self._wish("backing-up") == literal_key(url)

    def unpublished(self, statuses: list[CheckpointStatus]) -> list[CheckpointStatus]:
        """The grafts that are still to be published, including those that may yet pass the gate."""
        if not (wish := self._wish("publishing")):
            return []
        best = best_of(scores_by_name(statuses))
        return [
            status
            for status in statuses
            if status.state in (State.GRAFTED, State.FINAL)
            and not (status.scores and status.scores.gate_failures)
            and (wish.endswith("-all") or status.name == best)
            and not self.published(status)
        ]

    def published(self, status: CheckpointStatus) -> Receipt | None:
        is_known = status.manifest and self._markers.keys(status.name, "published")
        return self._receipt(status.name, "published", self._graft_key(status)) if is_known else None

    def note_published(self, status: CheckpointStatus, receipt: Receipt) -> None:
        self._markers.forget(status.name, "published")
        self._markers.mark(status.name, "published", self._graft_key(status), json.dumps(receipt))

    def backed_up(self, checkpoint: Checkpoint) -> Receipt | None:
        """The receipt of its copy to resume from."""
        if self._markers.keys(checkpoint.name, "backed-up"):
            with suppress(FileNotFoundError):
                return self.backup_receipt(checkpoint.name, "backed-up", files_key(checkpoint.folder, checkpoint.files))
        return None

    def backup_receipt(self, name: str, kind: MarkKind, key: str) -> Receipt | None:
        return self._receipt(name, kind, f"{self._wish('backing-up')}-{key}")

    def backup_folders(self, name: str, kind: MarkKind) -> list[str]:
        """Where this run has sent such a copy, even of files that have changed or gone since."""
        keys = (key for key in self._markers.keys(name, kind) if key.startswith(f"{self._wish('backing-up')}-"))
        return [receipt.folder for key in keys if (receipt := self._receipt(name, kind, key))]

    def note_backed_up(self, name: str, kind: MarkKind, key: str, receipt: Receipt) -> None:
        self._markers.mark(name, kind, key := f"{literal_key(receipt.url)}-{key}", json.dumps(receipt))
        self._markers.keep_only(name, kind, key)

    def ahead_of_backup(self, statuses: list[CheckpointStatus], resume: Checkpoint | None) -> list[CheckpointStatus]:
        """Those after the last that was backed up, through the resume checkpoint."""
        if not (wish := self._wish("backing-up")) or resume is None:
            return []
        ahead: list[CheckpointStatus] = []
        for status in statuses:
            is_marked = any(key.startswith(wish) for key in self._markers.keys(status.name, "backed-up"))
            # Another checkpoint may have taken the name of the one that was backed up.
            is_backed_up = is_marked and (not status.facts.saved or self.backed_up(status.checkpoint))
            ahead = [] if is_backed_up else [*ahead, status]
            if status.name == resume.name:
                break
        return ahead

    def _wish(self, kind: MarkKind) -> str:
        return min(self._markers.keys(RUN, kind), default="")

    def _graft_key(self, status: CheckpointStatus) -> str:
        """With the scores', since the model card gives them."""
        assert status.manifest
        scores = status.scores.measured_with if status.scores else ""
        export = (
            f"-{literal_key(sorted((n, each.hash) for n, each in status.export.files.items()))}"
            if status.export
            else ""
        )
        return f"{self._wish('publishing')}-{content_key(status.manifest)}-{scores}{export}"

    def _receipt(self, name: str, kind: MarkKind, key: str) -> Receipt | None:
        with suppress(ValueError, TypeError):
            return Receipt(*json.loads(self._markers.text(name, kind, key)))
        return None

"""What the backup must hold of a run, and which of those parts it still lacks. Reads only the run's own disk."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.places import JOURNAL, trainers_folder
from regraft.checkpoints.weights.blocks import FileRecord
from regraft.core.keys import key_of
from regraft.data.settings import SYNTHETIC
from regraft.graft.undo.inputs import InputCopy, copies_in, without_a_copy
from regraft.graft.undo.record import RECORD
from regraft.run.classify import State
from regraft.run.markers import Markers, MarkKind
from regraft.run.resuming import last_good, resume_in
from regraft.run.scan import CheckpointStatus
from regraft.run.scores import TUNED, content_key
from regraft.run.uploads import Receipt, Uploads, files_key
from regraft.stages.destinations.settings import PublishSettings
from regraft.stages.destinations.survival import survives

# Each is a folder of the backup. `others` has the user's own files that clean-up left in a checkpoint.
Area = Literal["resume", "weights", "grafts", "undo", "others", "undo-inputs", "synthetic", "replies"]
MARKS: dict[Area, MarkKind] = {
    "resume": "backed-up",
    "weights": "weights-backed-up",
    "grafts": "graft-backed-up",
    "undo": "undo-backed-up",
    "others": "files-backed-up",
    "undo-inputs": "files-backed-up",
    "synthetic": "files-backed-up",
    "replies": "files-backed-up",
}
OWN_WEIGHTS: tuple[Area, ...] = ("resume", "weights")  # The areas whose copies need no graft to give the weights.


@dataclass(frozen=True)
class Part:
    """Files under one folder, which go to the backup as one copy."""

    area: Area
    name: str  # Of its checkpoint, or else of its folder.
    source: Path
    files: Sequence[str]
    expected: Mapping[str, FileRecord] = field(default_factory=dict)  # The hashes that a manifest gives for some.
    published: Receipt | None = None  # Where a graft's other files are.

    @cached_property
    def key(self) -> str:
        key = files_key(self.source, self.files)
        return key_of([key, self.published.url, self.published.folder]) if self.published else key

    @property
    def folder(self) -> str:
        """Its place in the backup. That is new whenever a file is, so that no whole copy is ever written over."""
        if self.area == "undo-inputs":  # Its name already covers its content.
            return f"{self.area}/{self.name}"
        return f"{self.area}/{self.name}{f'/{self.source.name}' if self.area == 'undo' else ''}.{self.key}"


def resume_part(checkpoint: Checkpoint) -> Part:
    return Part("resume", checkpoint.name, checkpoint.folder, checkpoint.files)


def weights_part(checkpoint: Checkpoint) -> Part:
    """All of a checkpoint but its optimizer. ZeRO's shards hold that too, and are left out beside gathered weights."""
    shards = {*checkpoint.weight_files} - {*checkpoint.gathered_files} if checkpoint.gathered_files else set()
    left_out = {*checkpoint.optimizer_files, *shards}
    names = [name for name in checkpoint.files if name not in left_out]
    return Part("weights", checkpoint.name, checkpoint.folder, names)


def text_parts(root: Path, *, with_replies: bool = True) -> list[Part]:
    """The generated texts, with the user's edits, and every reply that a generator has given."""
    folders: dict[Area, Path] = {"synthetic": trainers_folder(root) / SYNTHETIC}
    if with_replies:
        folders["replies"] = trainers_folder(root) / JOURNAL
    parts = (Part(area, area, folder, _files_under(folder)) for area, folder in folders.items())
    return [part for part in parts if part.files]


def has_source(status: CheckpointStatus) -> bool:
    return bool(status.facts.saved) and not status.facts.why_incomplete


def save_key(status: CheckpointStatus) -> str | None:
    """Tells this save from another of the same name. It stays the same when the checkpoint is cleaned up."""
    if status.name == TUNED:
        return content_key(status.manifest) if status.manifest else None
    return status.fingerprint if has_source(status) else status.facts.graft.made_from


class BackupPlan:
    """`models` are the run's checkpoints, oldest first, and its tuned model.

    `undo` is `retention.undo`, and `grafts` is true if the command at work grafts the checkpoints.
    """

    def __init__(
        self,
        root: Path,
        models: Sequence[CheckpointStatus],
        settings: PublishSettings,
        undo: str = "exact",
        grafts: bool = False,
    ) -> None:
        self.root, self.models, self._settings, self._undo = root, {each.name: each for each in models}, settings, undo
        self._grafts = grafts or any(each.facts.graft.exists for each in models)
        self.markers = Markers(root)
        self._uploads, self._checkpoints = Uploads(root, self.markers), [each for each in models if each.name != TUNED]

    def receipt(self, part: Part) -> Receipt | None:
        with suppress(FileNotFoundError):  # A file that has just gone has no copy that counts.
            if self.markers.keys(part.name, MARKS[part.area]):
                return self._uploads.backup_receipt(part.name, MARKS[part.area], part.key)
        return None

    def has_receipt(self, name: str, area: Area) -> bool:
        """True if some copy of that name was sent, even of files that have changed or gone since."""
        return bool(self._uploads.backup_folders(name, MARKS[area]))

    @cached_property
    def to_resume(self) -> list[CheckpointStatus]:
        """The checkpoints that must be resumable from the backup: the newest, and then the last good one."""
        newest = resume_in(self.markers, [each.checkpoint for each in self._checkpoints])
        names = [each.name for each in (newest, self._last_good) if each]
        return [self.models[name] for name in dict.fromkeys(names)]

    @cached_property
    def urgent(self) -> list[CheckpointStatus]:
        return [each for each in self.to_resume if not self.receipt(resume_part(each.checkpoint))]

    def parts_of(self, status: CheckpointStatus) -> list[Part]:
        """The parts that give this model back, other than a copy to resume from."""
        graft = status.facts.graft
        if status.name == TUNED:
            return [self._graft_part(status)] if status.state is State.GRAFTED else []
        if has_source(status):
            return [] if status.name in self._staying_resumable else [weights_part(status.checkpoint)]
        if status.state is not State.FINAL or graft.record_flaw or status.remnants:
            return []
        parts = [self._graft_part(status)]
        if status.undo and graft.record:
            for copy in self._input_copies:
                if any(map(copy.stands_for, graft.record.inputs.values())):
                    parts.append(Part("undo-inputs", copy.folder.name, copy.folder, copy.files, copy.listing.files))
            parts.append(Part("undo", status.name, status.undo, [*graft.record.files, RECORD], graft.record.files))
        if others := status.checkpoint.files:
            parts.append(Part("others", status.name, status.checkpoint.folder, others))
        return parts

    def superseded(self, name: str) -> list[Area]:
        """The areas whose copies of this checkpoint are no longer needed, once `parts_of` it have been sent."""
        status = self.models.get(name)
        if status and has_source(status):
            return [] if name in self._staying_resumable else ["resume"]
        if status and status.state is State.FINAL:
            return list(OWN_WEIGHTS) if self.parts_of(status) and self._is_undo_enough(status) else []
        return list(OWN_WEIGHTS) if self.was_pruned(name) else []

    def was_pruned(self, name: str) -> bool:
        """True if retention has deleted all of this checkpoint, as only a `prune_*` setting allows."""
        status, markers = self.models.get(name), self.markers
        had_no_graft = not markers.keys(name, "read-back")
        is_gone = status is None or (status.state is State.PRUNED and not status.facts.saved)
        return is_gone and bool(markers.keys(name, "cleaned")) and bool(markers.keys(name, "pruned") or had_no_graft)

    def due(self) -> Iterator[str]:
        """The names for which a part is to be sent or a copy removed, newest first. Nothing while any is `urgent`."""
        with_copies = {name for area in OWN_WEIGHTS for name in self.markers.names(MARKS[area])}
        for name in () if self.urgent else [*reversed(self.models), *sorted(with_copies - self.models.keys())]:
            parts = self.parts_of(self.models[name]) if name in self.models else []
            if not all(map(self.receipt, parts)) or any(self.has_receipt(name, each) for each in self.superseded(name)):
                yield name

    def every_part(self) -> list[Part]:
        parts = [resume_part(each.checkpoint) for each in self._checkpoints if has_source(each)]
        parts += [part for status in self.models.values() for part in self.parts_of(status)]
        return [*{(part.area, part.name): part for part in parts}.values(), *text_parts(self.root)]

    @cached_property
    def _last_good(self) -> CheckpointStatus | None:
        return last_good(self.markers, self._checkpoints)

    @cached_property
    def _staying_resumable(self) -> set[str]:
        """Besides `to_resume`, the copies that may yet turn out to be the last good one.

        While no checkpoint is known to be good, as after a change of settings, the oldest copy is the one that was.
        """
        copied = [each for each in self._checkpoints if has_source(each) and self.has_receipt(each.name, "resume")]
        staying = {each.name for each in self.to_resume}
        if not self._grafts:
            return staying
        if self._last_good:
            copied = [each for each in copied if (each.checkpoint.step or 0) > (self._last_good.checkpoint.step or 0)]
        else:
            staying |= {each.name for each in copied[:1]}
        return staying | {each.name for each in copied if each.state is State.PENDING or each.awaits_scores}

    @cached_property
    def _input_copies(self) -> list[InputCopy]:
        return copies_in(self.root)

    def _is_undo_enough(self, status: CheckpointStatus) -> bool:
        """True if the graft and its record give back all of the weights that the user has asked to keep."""
        if (record := status.facts.graft.record) is None:
            return self._undo == "none" and status.facts.graft.made_from in status.facts.cleaned
        return not without_a_copy(record.inputs, self._input_copies) and not (record.rounded and self._undo == "exact")

    def _graft_part(self, status: CheckpointStatus) -> Part:
        """Of a published graft, only the files that its published copy lacks, or holds with other content."""
        assert status.manifest
        names, edited = _files_under(status.graft), status.facts.graft.edited
        expected = {name: each for name, each in status.manifest.files.items() if name not in edited}
        published = self._uploads.published(status)
        if not (published and self._outlives_the_disk(published)):
            return Part("grafts", status.name, status.graft, names, expected)
        names = [name for name in names if name not in expected or not name.endswith(".safetensors")]
        return Part("grafts", status.name, status.graft, names, expected, published)

    def _outlives_the_disk(self, published: Receipt) -> bool:
        """True if a published graft can be counted on wherever the backup can."""
        url, backup = published.url, str(self._settings.backup)
        if not published.folder:  # At the top of a hub repository, the next winner replaces it.
            return False
        if not url.startswith("/"):
            return True
        with suppress(OSError):
            is_beside_backup = backup.startswith("/") and os.stat(url).st_dev == os.stat(backup).st_dev
            return is_beside_backup and (not self._settings.release or survives(url, self._settings))
        return False


def _files_under(folder: Path) -> list[str]:
    """Hidden files are drafts, an editor's or our own."""
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("[!.]*") if path.is_file())

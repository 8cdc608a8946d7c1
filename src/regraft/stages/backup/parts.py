"""Works out what the backup must hold of a run, and which of those parts it lacks. Reads only the run's own disk."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.places import JOURNAL, trainers_folder
from regraft.checkpoints.weights.blocks import FileRecord
from regraft.core.keys import key_of
from regraft.data.settings import SYNTHETIC
from regraft.graft.undo.inputs import InputCopy, copies_in, without_a_copy
from regraft.graft.undo.record import RECORD
from regraft.run.classify import State
from regraft.run.keeping import Run, Stages
from regraft.run.model import CheckpointModel, Model
from regraft.run.resuming import files_key, last_good, resume_in
from regraft.stages.destinations.receipts import OWN_WEIGHTS, Area, Receipt, Receipts
from regraft.stages.destinations.settings import publish_settings
from regraft.stages.destinations.survival import survives


@dataclass(frozen=True)
class Part:
    """Files under one folder, which go to the backup as one copy."""

    area: Area
    name: str  # The name of its model, or else of its folder.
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
        """The part's folder in the backup.

        It changes whenever a file does, so that no whole copy is ever written over.
        """
        if self.area == "undo-inputs":  # Its name already covers its content.
            return f"{self.area}/{self.name}"
        return f"{self.area}/{self.name}{f'/{self.source.name}' if self.area == 'undo' else ''}.{self.key}"


def receipt_for(part: Part, receipts: Receipts) -> Receipt | None:
    """Returns the receipt for a copy of the part's files as they are now."""
    with suppress(FileNotFoundError):  # A file that has just gone has no copy that counts.
        if receipts.last_sent(part.name, part.area):
            return receipts.in_backup(part.name, part.area, part.key)
    return None


def resume_part(checkpoint: Checkpoint) -> Part:
    return Part("resume", checkpoint.name, checkpoint.folder, checkpoint.files)


def weights_part(checkpoint: Checkpoint) -> Part:
    """Returns all of a checkpoint but its optimizer.

    ZeRO's shards hold that too, and are left out beside gathered weights.
    """
    shards = {*checkpoint.weight_files} - {*checkpoint.gathered_files} if checkpoint.gathered_files else set()
    left_out = {*checkpoint.optimizer_files, *shards}
    names = [name for name in checkpoint.files if name not in left_out]
    return Part("weights", checkpoint.name, checkpoint.folder, names)


def text_parts(root: Path, *, with_replies: bool = True) -> list[Part]:
    """Returns the parts for the generated texts, with the user's edits, and for every reply that a generator
    has given.
    """
    folders: dict[Area, Path] = {"synthetic": trainers_folder(root) / SYNTHETIC}
    if with_replies:
        folders["replies"] = trainers_folder(root) / JOURNAL
    parts = (Part(area, area, folder, _files_under(folder)) for area, folder in folders.items())
    return [part for part in parts if part.files]


class BackupPlan:
    """Says which parts of a run the backup must hold, and which of them it still lacks.

    `undo` is `retention.undo`, and `grafts` is true if the command at work grafts the checkpoints.
    """

    def __init__(self, run: Run, stages: Stages, undo: str = "exact", *, grafts: bool = False) -> None:
        self.root, self.models, self.marks = run.root, {model.name: model for model in run.models}, run.marks
        self.settings, self.receipts = publish_settings(stages), Receipts.of(run)
        self._stages, self._undo, self._checkpoints = stages, undo, run.checkpoints
        self._grafts = grafts or any(model.graft_facts.exists for model in run.models)

    def receipt(self, part: Part) -> Receipt | None:
        return receipt_for(part, self.receipts)

    @cached_property
    def to_resume(self) -> list[CheckpointModel]:
        """The checkpoints that must be resumable from the backup: the newest, and then the last good one."""
        newest = resume_in(self.marks, [model.checkpoint for model in self._checkpoints])
        names = dict.fromkeys(kept.name for kept in (newest, self._last_good) if kept)
        return [model for name in names for model in self._checkpoints if model.name == name]

    @cached_property
    def urgent(self) -> list[CheckpointModel]:
        """Those of `to_resume` that have no copy yet."""
        return [model for model in self.to_resume if not self.receipt(resume_part(model.checkpoint))]

    def parts_of(self, model: Model) -> list[Part]:
        """Returns the parts that give this model back, other than a copy to resume from, and its stages' files."""
        files = [str(path.relative_to(self.root)) for stage in self._stages for path in stage.files(self.root, model)]
        outputs = [Part("outputs", model.name, self.root, sorted(files))] if files and model.save_key else []
        return [*self._parts_for_weights(model), *outputs]

    def _parts_for_weights(self, model: Model) -> list[Part]:
        graft = model.graft_facts
        if not isinstance(model, CheckpointModel):
            return [self._graft_part(model)] if model.state is State.GRAFTED else []
        if model.has_source:
            return [] if model.name in self._staying_resumable else [weights_part(model.checkpoint)]
        if model.state is not State.FINAL or graft.undo_flaw or model.remnants:
            return []
        parts = [self._graft_part(model)]
        if model.undo and graft.undo_record:
            for copy in self._input_copies:
                if any(map(copy.stands_for, graft.undo_record.inputs.values())):
                    parts.append(Part("undo-inputs", copy.folder.name, copy.folder, copy.files, copy.listing.files))
            parts.append(
                Part("undo", model.name, model.undo, [*graft.undo_record.files, RECORD], graft.undo_record.files)
            )
        if others := model.checkpoint.files:
            parts.append(Part("others", model.name, model.checkpoint.folder, others))
        return parts

    def superseded(self, name: str) -> list[Area]:
        """Returns the areas whose copies of this checkpoint are needless, once the parts of `parts_of` have
        been sent.
        """
        model = self.models.get(name)
        if isinstance(model, CheckpointModel) and model.has_source:
            return [] if name in self._staying_resumable else ["resume"]
        if isinstance(model, CheckpointModel) and model.state is State.FINAL:
            return list(OWN_WEIGHTS) if self._parts_for_weights(model) and self._is_undo_enough(model) else []
        return list(OWN_WEIGHTS) if self.was_pruned(name) else []

    def was_pruned(self, name: str) -> bool:
        """True if retention has deleted all of this checkpoint, as only a `prune_*` setting allows."""
        model, marks = self.models.get(name), self.marks
        had_no_graft = not marks.keys(name, "read-back")
        is_gone = model is None or (
            isinstance(model, CheckpointModel) and model.state is State.PRUNED and not model.facts.saved
        )
        return is_gone and bool(marks.keys(name, "cleaned")) and bool(marks.keys(name, "pruned") or had_no_graft)

    def due(self) -> Iterator[str]:
        """Yields the names for which a part is to be sent or a copy removed, newest first.

        Yields none while any is `urgent`.
        """
        gone = self.marks.names("cleaned") - self.models.keys()  # Their copies may be needless now.
        for name in () if self.urgent else [*reversed(self.models), *sorted(gone)]:
            parts = self.parts_of(self.models[name]) if name in self.models else []
            if not all(map(self.receipt, parts)) or any(
                self.receipts.last_sent(name, area) for area in self.superseded(name)
            ):
                yield name

    def every_part(self) -> list[Part]:
        parts = [resume_part(model.checkpoint) for model in self._checkpoints if model.has_source]
        parts += [part for model in self.models.values() for part in self.parts_of(model)]
        return [*{(part.area, part.name): part for part in parts}.values(), *text_parts(self.root)]

    @cached_property
    def _last_good(self) -> CheckpointModel | None:
        return last_good(self.marks, self._checkpoints)

    @cached_property
    def _staying_resumable(self) -> set[str]:
        """The names of the checkpoints whose whole copies stay: `to_resume`, and those that may yet be the last good
        one.

        While no checkpoint is known to be good, as after a change of settings, the oldest copy is the one that was.
        """
        copied = [
            model for model in self._checkpoints if model.has_source and self.receipts.last_sent(model.name, "resume")
        ]
        staying = {model.name for model in self.to_resume}
        if not self._grafts:
            return staying
        if self._last_good:
            copied = [
                model for model in copied if (model.checkpoint.step or 0) > (self._last_good.checkpoint.step or 0)
            ]
        else:
            staying |= {model.name for model in copied[:1]}
        return staying | {model.name for model in copied if model.state is State.PENDING or model.awaits_scores}

    @cached_property
    def _input_copies(self) -> list[InputCopy]:
        return copies_in(self.root)

    def _is_undo_enough(self, model: CheckpointModel) -> bool:
        """True if the graft and its record give back all of the weights that the user has asked to keep."""
        if (record := model.graft_facts.undo_record) is None:
            return self._undo == "none" and model.graft_facts.made_from in model.facts.cleaned
        return not without_a_copy(record.inputs, self._input_copies) and not (record.rounded and self._undo == "exact")

    def _graft_part(self, model: Model) -> Part:
        """Returns the part for a graft.

        For a published graft, that leaves out the weights, which its published copy has.
        """
        assert model.manifest
        names, edited = _files_under(model.graft), model.graft_facts.edited
        expected = {name: file for name, file in model.manifest.files.items() if name not in edited}
        published = self.receipts.published(model)
        if not (published and self._outlives_the_disk(published)):
            return Part("grafts", model.name, model.graft, names, expected)
        names = [name for name in names if name not in expected or not name.endswith(".safetensors")]
        return Part("grafts", model.name, model.graft, names, expected, published)

    def _outlives_the_disk(self, published: Receipt) -> bool:
        """True if a published graft can be counted on wherever the backup can."""
        url, backup = published.url, str(self.settings.backup)
        if not published.folder:  # At the top of a hub repository, the next winner replaces it.
            return False
        if not url.startswith("/"):
            return True
        with suppress(OSError):
            is_beside_backup = backup.startswith("/") and os.stat(url).st_dev == os.stat(backup).st_dev
            return is_beside_backup and (not self.settings.release or survives(url, self.settings))
        return False


def _files_under(folder: Path) -> list[str]:
    """Lists a folder's files, without hidden ones: those are drafts, an editor's or regraft's own."""
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("[!.]*") if path.is_file())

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
    """A set of local files under one folder, such as a checkpoint or a graft, that is backed up as a unit."""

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
        """The folder in the backup that these files are copied to.

        Its name changes whenever one of the files does, so that no complete copy is ever written over.
        """
        if self.area == "undo-inputs":  # Its name already covers its content.
            return f"{self.area}/{self.name}"
        return f"{self.area}/{self.name}{f'/{self.source.name}' if self.area == 'undo' else ''}.{self.key}"


def receipt_for(part: Part, receipts: Receipts) -> Receipt | None:
    """Returns the receipt which shows that the part's files, as they are now, are in the backup.

    None if they are not.
    """
    with suppress(FileNotFoundError):  # A file that has just gone has no copy that counts.
        if receipts.last_sent(part.name, part.area):
            return receipts.in_backup(part.name, part.area, part.key)
    return None


def resume_part(checkpoint: Checkpoint) -> Part:
    return Part("resume", checkpoint.name, checkpoint.folder, checkpoint.files)


def weights_part(checkpoint: Checkpoint) -> Part:
    """Returns the files of a checkpoint that are backed up to keep its weights: all but the optimizer state.

    ZeRO's shards hold optimizer state too, so they are left out if the checkpoint also has gathered weights.
    """
    shards = {*checkpoint.weight_files} - {*checkpoint.gathered_files} if checkpoint.gathered_files else set()
    left_out = {*checkpoint.optimizer_files, *shards}
    names = [name for name in checkpoint.files if name not in left_out]
    return Part("weights", checkpoint.name, checkpoint.folder, names)


def text_parts(root: Path, *, with_replies: bool = True) -> list[Part]:
    """Returns what is backed up of `synthesize`'s work: the generated texts, and the generator's raw replies.

    The texts include any edits that the user has made.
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
        """The checkpoints that must be resumable from the backup, and have no copy there yet."""
        return [model for model in self.to_resume if not self.receipt(resume_part(model.checkpoint))]

    def parts_of(self, model: Model) -> list[Part]:
        """Returns what the backup needs to restore this model's weights, and the files that stages wrote for the model.

        The full copy of a checkpoint that training can resume from is not among them: see `to_resume`.
        """
        files = [str(path.relative_to(self.root)) for stage in self._stages for path in stage.files(self.root, model)]
        outputs = [Part("outputs", model.name, self.root, sorted(files))] if files and model.save_key else []
        return [*self._parts_for_weights(model), *outputs]

    def _parts_for_weights(self, model: Model) -> list[Part]:
        graft = model.graft_facts
        if not isinstance(model, CheckpointModel):
            return [self._graft_part(model)] if model.state is State.GRAFTED else []
        if model.has_source:
            # The copy that stays may be of an earlier checkpoint of this name.
            has_copy = model.name in self._staying_resumable and self.receipt(resume_part(model.checkpoint))
            is_to_resume = any(kept.name == model.name for kept in self.to_resume)
            return [] if has_copy or is_to_resume else [weights_part(model.checkpoint)]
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
        """Returns the backup's areas, such as `resume`, whose copy of this checkpoint is no longer needed.

        Those copies may be removed only after all that `parts_of` returns has been sent.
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
        """Yields the names of the models that have files to back up or a needless copy to remove, newest first.

        It yields none while a checkpoint to resume from still lacks its copy, because that is sent first.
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
        """The names of the checkpoints whose full, resumable copies must stay in the backup.

        They are those of `to_resume`, and those that may yet become the last good checkpoint. While none is known to be
        good, as after a change of settings, the oldest copy stays too, because it was the last good one before.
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
        """True if the graft and its undo record can rebuild the checkpoint as exactly as `retention.undo` asks."""
        if (record := model.graft_facts.undo_record) is None:
            return self._undo == "none" and model.graft_facts.made_from in model.facts.cleaned
        return not without_a_copy(record.inputs, self._input_copies) and not (record.rounded and self._undo == "exact")

    def _graft_part(self, model: Model) -> Part:
        """Returns the files of a graft that go to the backup.

        The weights are left out if the graft is published in a place that lasts as long as the backup.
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
        """True if a graft's published copy will last as long as the backup, which then need not hold its weights."""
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
    """Lists the files under a folder, except hidden ones, which are an editor's or regraft's temporary files."""
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("[!.]*") if path.is_file())

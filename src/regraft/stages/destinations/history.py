"""Decides whether the run on this disk continues the one in the backup."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.discovery import newest_complete
from regraft.checkpoints.weights.blocks import record_of_file
from regraft.core.errors import InputError
from regraft.core.keys import key_of
from regraft.run.facts import GraftFailure
from regraft.run.marks import Marks
from regraft.run.model import CheckpointModel, Model, checkpoints_among
from regraft.run.record import entry_of
from regraft.run.resuming import resume_in
from regraft.run.scores import read_scores
from regraft.run.tuned import scan_models
from regraft.stages.destinations.copies import read_copy
from regraft.stages.destinations.index import Index, Save
from regraft.stages.destinations.receipts import BackedUp, destinations_of, expect
from regraft.stages.destinations.store import Store


@dataclass
class History:
    """Compares the checkpoints in the backup's index with those under `root`.

    If a local checkpoint matches under a new fingerprint, as after a restore, that fingerprint is added to the index.
    """

    store: Store
    index: Index
    root: Path

    @cached_property
    def on_disk(self) -> dict[str, Model]:
        return {model.name: model for model in scan_models(self.root, None)}

    @cached_property
    def marks(self) -> Marks:
        return Marks(self.root)

    def holds(self, save: Save) -> bool:
        """True if the local disk has this very checkpoint of the backup, whole or cleaned up, and not just its name."""
        model = self.on_disk.get(save.name)
        if model is None or (key := model.save_key) is None:
            return False
        restored_as = {restored_key(key, known) for known in save.fingerprints}
        if key not in save.fingerprints:
            was_restored = not restored_as.isdisjoint(model.record.get(BackedUp).restored_as)
            if not (was_restored or self._has_same_weights(save, model)):
                return False
            save.fingerprints.append(key)
        return True

    @property
    def holds_head(self) -> bool:
        """True if this run sent or fetched the backup's newest checkpoint, or has it on the disk."""
        if (head := self.index.head_save) is None:
            return True
        key = self.index.head.rpartition(".")[2]
        receipt = entry_of(self.root, head.name, BackedUp).receipts.get("resume")  # Release 0.1 left only that.
        was_sent = receipt is not None and receipt.key.endswith(key)
        return was_sent or key == destinations_of(self.root).head or self.holds(head)

    @property
    def is_behind(self) -> bool:
        """True if the backup's newest checkpoint is later than any local one to resume from, and is of the same run."""
        if (head := self.index.head_save) is None:
            return False
        checkpoints = [model.checkpoint for model in checkpoints_among(self.on_disk.values())]
        resume, newest = resume_in(self.marks, checkpoints), newest_complete(checkpoints)
        if resume and ((resume.step or 0) >= head.step or self.is_ruined(head)):
            return False
        return newest is None or ((save := self.index.named(newest.name)) is not None and self.holds(save))

    def is_ruined(self, save: Save) -> bool:
        """True if a backed-up checkpoint must not be resumed from.

        That is so if it holds NaN or infinity, or if the user removed it after its graft failed or missed the quality
        gate.
        """
        if not self.marks.keys(save.name, "diverged").isdisjoint(save.fingerprints):
            return True
        if save.name in self.on_disk:
            return False
        has_failed = entry_of(self.root, save.name, GraftFailure).key.startswith(tuple(save.fingerprints))
        scores = read_scores(self.root, save.name)
        return self.holds_head and (has_failed or bool(scores and scores.gate_failures))

    def checkpoint(self, name: str) -> Checkpoint:
        model = self.on_disk[name]
        assert isinstance(model, CheckpointModel)
        return model.checkpoint

    def require_head(self) -> None:
        if not self.holds_head:
            raise self.refusal()

    def refusal(self) -> InputError:
        url, head = self.store.url, self.index.head_save
        assert head
        where = "ROOT" if self.is_behind else "NEW_FOLDER"
        return InputError(
            f"{url}: holds a {head.name} that is not in the history of {self.root}, so another copy of this run has "
            f"trained on. To carry that copy on, fetch it: `regraft restore {url} {where}`. "
            "To carry this copy on, name a new publish.backup."
        )

    def note_head(self) -> None:
        """Remembers that this run has sent or fetched the backup's newest checkpoint."""
        expect(self.root, head=self.index.head.rpartition(".")[2])

    def _has_same_weights(self, save: Save, model: Model) -> bool:
        """True if a local checkpoint's weight files have the same hashes as those of `save` in the backup.

        Fingerprints cannot show that, because copying a checkpoint without its file times changes its fingerprint.
        """
        if save.weights_area is None or not (isinstance(model, CheckpointModel) and model.has_source):
            return False
        checkpoint, there = model.checkpoint, read_copy(self.store, save.copies[save.weights_area]).files
        with suppress(FileNotFoundError):
            names = checkpoint.gathered_files or checkpoint.weight_files
            return bool(names) and all(there.get(name) == record_of_file(checkpoint.folder / name) for name in names)
        return False


def restored_key(on_disk: str, in_backup: str) -> str:
    """Returns a key which records that a restored checkpoint and one in the backup are the same checkpoint."""
    return key_of([on_disk, in_backup])

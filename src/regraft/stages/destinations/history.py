"""Whether the run on this disk continues the one in the backup."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from regraft.checkpoints.layouts.discovery import newest_complete
from regraft.checkpoints.weights.blocks import record_of_file
from regraft.core.errors import InputError
from regraft.core.keys import key_of
from regraft.run.markers import RUN, Markers
from regraft.run.resuming import resume_in
from regraft.run.scan import CheckpointStatus
from regraft.run.scores import read_scores
from regraft.run.tuned import scan_models
from regraft.stages.backup.parts import has_source, save_key
from regraft.stages.destinations.copies import read_copy
from regraft.stages.destinations.index import Index, Save
from regraft.stages.destinations.store import Store


@dataclass
class History:
    """Compares the backup's list with the checkpoints under `root`. The list learns each new fingerprint of a save."""

    store: Store
    index: Index
    root: Path

    @cached_property
    def on_disk(self) -> dict[str, CheckpointStatus]:
        return {status.name: status for status in scan_models(self.root, None)}

    @cached_property
    def markers(self) -> Markers:
        return Markers(self.root)

    def holds(self, save: Save) -> bool:
        """True if this very save is on the disk, whole or cleaned up."""
        status = self.on_disk.get(save.name)
        if status is None or (key := save_key(status)) is None:
            return False
        restored_as = {restored_key(key, each) for each in save.fingerprints}
        if key not in save.fingerprints:
            if restored_as.isdisjoint(self.markers.keys(save.name, "restored")) and not self._has_same_weights(
                save, status
            ):
                return False
            save.fingerprints.append(key)
        return True

    @property
    def holds_head(self) -> bool:
        """True if this run sent or fetched the backup's newest checkpoint, or has it on the disk."""
        if (head := self.index.head_save) is None:
            return True
        key = self.index.head.rpartition(".")[2]
        # Release 0.1 left only a receipt.
        was_sent = any(each.endswith(key) for each in self.markers.keys(head.name, "backed-up"))
        return was_sent or key in self.markers.keys(RUN, "head") or self.holds(head)

    @property
    def is_behind(self) -> bool:
        """True if the backup's newest checkpoint is ahead of the disk, and all on the disk leads up to it."""
        if (head := self.index.head_save) is None:
            return False
        checkpoints = [status.checkpoint for status in self.on_disk.values()]
        resume, newest = resume_in(self.markers, checkpoints), newest_complete(checkpoints)
        if resume and ((resume.step or 0) >= head.step or self.is_ruined(head)):
            return False
        return newest is None or ((save := self.index.named(newest.name)) is not None and self.holds(save))

    def is_ruined(self, save: Save) -> bool:
        """True if the save was found to hold NaN, or if the user has removed it after its graft or its gate failed."""
        if not self.markers.keys(save.name, "diverged").isdisjoint(save.fingerprints):
            return True
        if save.name in self.on_disk:
            return False
        has_failed = any(key.startswith(tuple(save.fingerprints)) for key in self.markers.keys(save.name, "failed"))
        scores = read_scores(self.root, save.name)
        return self.holds_head and (has_failed or bool(scores and scores.gate_failures))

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
        self.markers.mark(RUN, "head", key := self.index.head.rpartition(".")[2])
        self.markers.keep_only(RUN, "head", key)

    def _has_same_weights(self, save: Save, status: CheckpointStatus) -> bool:
        """A copy that keeps no times has another fingerprint, and the same content."""
        if save.weights_area is None or not has_source(status):
            return False
        checkpoint, there = status.checkpoint, read_copy(self.store, save.copies[save.weights_area]).files
        with suppress(FileNotFoundError):
            names = checkpoint.gathered_files or checkpoint.weight_files
            return bool(names) and all(there.get(name) == record_of_file(checkpoint.folder / name) for name in names)
        return False


def restored_key(on_disk: str, in_backup: str) -> str:
    """The key of the mark that says that these two fingerprints are of one save."""
    return key_of([on_disk, in_backup])

"""Sends a run's files to its backup, and removes from the backup the copies that newer ones have made needless."""

import logging
import tarfile
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.checkpoints.layouts.places import trainers_folder
from regraft.checkpoints.weights.blocks import FileRecord
from regraft.core.errors import RegraftError, TransientError, explaining_os_errors
from regraft.run.attempts import Launches, read_attempts
from regraft.run.keeping import Run, Stages
from regraft.run.locks import lock_in
from regraft.run.marks import Marks
from regraft.run.record import RUN, entry_of
from regraft.run.resuming import prove_finite, resume_in
from regraft.run.run_file import MERGE_FILE, RUN_FILE
from regraft.run.scores import TUNED, score_files
from regraft.run.spec import GraftSpec
from regraft.run.tuned import scan_models
from regraft.run.tuning import result_file
from regraft.stages.backup.checking import check_copies_of
from regraft.stages.backup.parts import BackupPlan, Part, receipt_for, resume_part, text_parts
from regraft.stages.destinations.copies import COPY, read_copy, remove_copy, send_copy
from regraft.stages.destinations.history import History
from regraft.stages.destinations.index import Index, Save, read_index
from regraft.stages.destinations.owner import Sender
from regraft.stages.destinations.receipts import OWN_WEIGHTS, Area, Receipt, Receipts
from regraft.stages.destinations.store import Store
from regraft.stages.destinations.transfer import seal

Result = TypeVar("Result")

_TEXTS_SECONDS = 300.0
_CONTENTS = {"weights": "the weights", "grafts": "the graft", "undo": "the undo record", "outputs": "the outputs"}
LOCK = "backing-up"
REPLIES = "replies.tar"  # There is a file of replies for each passage, and a bucket bills each request.

log = logging.getLogger(__name__)


def back_up(sender: Sender, checkpoint: Checkpoint) -> str | None:
    """Copies a whole checkpoint to the backup, so that training can resume from it, and returns the copy's URL.

    Returns None, and sends nothing, if the checkpoint holds NaN or infinity.
    """
    with _writing(sender) as backup:
        if problem := checkpoint.why_not_resumable:
            raise TransientError(f"{checkpoint.path}: is not backed up, since {problem}. Was it deleted meanwhile?")
        if not prove_finite(checkpoint, backup.history.marks):
            return None
        url = f"{backup.store.url}/{backup.send_resumable(checkpoint)}"
    log.info("%s is backed up and verified: %s", checkpoint.name, url)
    return url


def back_up_weights(sender: Sender, name: str, spec: GraftSpec | None, stages: Stages, undo: str) -> None:
    """Backs up the files from which one model's weights can be restored.

    It then removes that model's larger copies from the backup, such as the one with optimizer state.
    """
    root = sender.root
    check_copies_of(root, stages, name)  # A copy that is to stand in for another must still be there.
    with _writing(sender) as backup:
        plan = BackupPlan(Run(root, scan_models(root, spec)), stages, undo, grafts=spec is not None)
        if name not in plan.due():
            return
        model = plan.models.get(name)
        if model and (parts := plan.parts_of(model)):
            save = backup.save_named(name, model.step or 0, str(model.save_key))
            due = [part for part in parts if not plan.receipt(part) or backup.lacks(part, save)]
            backup.send(due, save, grafts={"notes": _notes_about(root, name)})
            backup.remove(save, plan.superseded(name))
            what = " and ".join(_CONTENTS[part.area] for part in parts if part.area in _CONTENTS)
            log.info("backed up and verified %s of %s", what, name)
        if plan.was_pruned(name):
            save_there = backup.index.named(name)
            if save_there and not plan.marks.keys(name, "cleaned").isdisjoint(save_there.fingerprints):
                backup.remove(save_there, list(OWN_WEIGHTS))
        plan.receipts.forget_in_backup(name, *plan.superseded(name))


def back_up_texts(sender: Sender) -> None:
    """Sends the generated texts and the generator's replies, if they have changed."""
    receipts = Receipts(sender.root)
    if parts := [part for part in text_parts(sender.root) if not receipt_for(part, receipts)]:
        with _writing(sender) as backup:
            for part in parts:
                backup.send_texts(part)
        log.info("the generated texts are backed up and verified: %s", sender.settings.backup)


def backing_up_texts(sender: Sender, write: Callable[[], Result]) -> Result:
    """Calls `write`, which generates texts. Replies cost money, so they are backed up meanwhile and at the end."""
    if not sender.settings.backup:
        return write()
    done = threading.Event()

    def back_up_now_and_then() -> None:
        while not done.wait(_TEXTS_SECONDS):
            _try_to_back_up_texts(sender)

    beside = threading.Thread(target=back_up_now_and_then, daemon=True)
    beside.start()
    try:
        return write()
    finally:
        done.set()
        beside.join()
        _try_to_back_up_texts(sender)


def _try_to_back_up_texts(sender: Sender) -> None:
    """Backs up the generated texts, and only warns if that fails.

    The stage `back up` tries again later, and fails the run if it cannot send them either.
    """
    try:
        back_up_texts(sender)
    except RegraftError as error:
        log.warning("the generated texts are not backed up yet: %s", error)


def back_up_newest(sender: Sender) -> None:
    """Backs up the newest checkpoint and then the generated texts, when the machine may be about to shut down."""
    root, receipts = sender.root, Receipts(sender.root)
    while (newest := resume_in(Marks(root), find_checkpoints(root))) and not receipts.resumable_copy(newest):
        if back_up(sender, newest):
            break
    back_up_texts(sender)


@contextmanager
def _writing(sender: Sender) -> Iterator["_Backup"]:
    root, url = sender.root, sender.settings.backup
    assert url
    with explaining_os_errors(root), lock_in(root, LOCK, root), sender.claiming(url) as store:
        history = History(store, read_index(store), root)
        if find_checkpoints(root):
            history.require_head()
        yield _Backup(sender, history)


@dataclass
class _Backup:
    """A backup that is open for writing."""

    sender: Sender
    history: History

    @property
    def store(self) -> Store:
        return self.history.store

    @property
    def index(self) -> Index:
        return self.history.index

    def save_named(self, name: str, step: int, fingerprint: str) -> Save:
        """Returns the entry for a local model in the backup's index, and adds one if there is none.

        Entries that another run or an earlier start wrote are first marked as set aside.
        """
        earlier, history = self.index.history, self.history
        if earlier and not any(map(history.holds, reversed(earlier))):  # Another run now saves in this folder.
            self._set_aside(earlier)
            self.sender.forget_settings(self.store)
        if (save := self.index.named(name)) and not history.holds(save):
            if name == TUNED:  # It can be made again from its checkpoints.
                self.index.to_remove += save.copies.values()
                save.copies = {}
            self._set_aside([save])
        if (save := self.index.named(name)) is None:
            known = (
                listed for listed in self.index.saves if listed.name == name and fingerprint in listed.fingerprints
            )
            if (save := next(known, None)) is None:
                self.index.saves.append(save := Save(name=name, step=step, fingerprints=[fingerprint]))
            save.is_aside = False
        return save

    def lacks(self, part: Part, save: Save) -> bool:
        return part.area != "undo-inputs" and save.copies.get(part.area) != part.folder

    def send_resumable(self, checkpoint: Checkpoint) -> str:
        root, part = self.sender.root, resume_part(checkpoint)
        save = self.save_named(part.name, checkpoint.step or 0, checkpoint.fingerprint())
        trainers = trainers_folder(root)
        launches = entry_of(trainers, RUN, Launches).batches
        if self._is_newest(checkpoint):
            later = (listed for listed in self.index.history if listed.step > save.step)
            self._set_aside([listed for listed in later if not self.history.holds(listed)])
            self.index.head = part.folder
        about = {"pointers": checkpoint.pointers, "launches": launches, "attempts": read_attempts(root)}
        notes = _texts_of(trainers, RUN_FILE) | _texts_of(root, MERGE_FILE)
        self.send([part], save, resume={"notes": notes, **about})
        if self.index.head == part.folder:
            self.history.note_head()
        self._remove_unfinished("resume")
        return part.folder

    def send(self, parts: Sequence[Part], save: Save, **by_area: dict[str, Any]) -> None:
        """Copies parts of one model to the backup. `by_area` has further facts to store with the copy of an area.

        The index takes all the copies in one write, since a graft and its undo record are of use only together. The
        receipts come last, since a copy that the index lacks is not restored.
        """
        store, seals = self.store, []
        for part in parts:
            earlier = save.copies.get(part.area)
            about = by_area.get(part.area, {}) | {"name": part.name, "step": save.step, "save": save.fingerprints[0]}
            about["published"] = part.published and (part.published.url, part.published.folder)
            copy = send_copy(store, part.folder, part.source, part.files, self._expected(part, save), **about)
            seals.append(seal(store, f"{part.folder}/files", copy.files))
            if part.area != "undo-inputs":
                save.copies[part.area] = part.folder
                if earlier and earlier == self.index.head:
                    self.index.head = part.folder
                # An undo record stays, since an earlier graft that it belongs to may be published.
                self.index.to_remove += [earlier] if earlier and part.area != "undo" else []
        if parts:
            self.index.store_in(store)
        for part, sealed_as in zip(parts, seals, strict=True):
            self._note(part, part.key, sealed_as)

    def send_texts(self, part: Part) -> None:
        """Sends the generated texts, or the generator's replies, to the backup.

        The backup's earlier copy is removed only if this run sent or fetched it, and so has all that it held.
        """
        key, earlier = part.key, self.index.texts.get(part.area)
        with tempfile.TemporaryDirectory(dir=self.sender.root / ".regraft") as scratch:
            source, names = (
                (_packed(part, Path(scratch)), [REPLIES]) if part.area == "replies" else (part.source, part.files)
            )
            copy = send_copy(self.store, part.folder, source, names, {}, name=part.name)
        if (last := Receipts(self.sender.root).last_sent(part.name, part.area)) and last.folder == earlier:
            self.index.to_remove.append(last.folder)
        self.index.texts[part.area] = part.folder
        self.index.store_in(self.store)
        self._note(part, key, seal(self.store, f"{part.folder}/files", copy.files))

    def remove(self, save: Save, areas: list[Area]) -> None:
        """Removes one model's copies from these areas of the backup.

        The copy that training would resume from always stays.
        """
        needless = [area for area in areas if area in save.copies and save.copies[area] != self.index.head]
        self.index.to_remove += [save.copies.pop(area) for area in needless]
        if self.index.to_remove:
            self.index.store_in(self.store)

    def _is_newest(self, checkpoint: Checkpoint) -> bool:
        """True if this checkpoint should become the one that a restored run resumes from."""
        if (head := self.index.head_save) is None or (checkpoint.step or 0) >= head.step:
            return True
        if not self.history.holds(head):  # The user has removed it, or set it aside.
            resume = resume_in(self.history.marks, find_checkpoints(self.sender.root))
            return resume is not None and resume.name == checkpoint.name
        on_disk = self.history.checkpoint(head.name)  # The first release copied one with NaN too.
        return not on_disk.why_incomplete and not prove_finite(on_disk, self.history.marks)

    def _expected(self, part: Part, save: Save) -> Mapping[str, FileRecord]:
        """Returns the hashes that a part's files must have to be backed up.

        For weights, they are those of the backup's earlier copy, so that weights damaged by a failing disk never
        replace a sound copy.
        """
        earlier = save.copies[save.weights_area] if save.weights_area else None
        if part.area not in OWN_WEIGHTS or earlier is None or not self.store.size(f"{earlier}/{COPY}"):
            return part.expected
        weights = self.history.checkpoint(part.name).weight_files
        return {name: file for name, file in read_copy(self.store, earlier).files.items() if name in weights}

    def _set_aside(self, saves: list[Save]) -> None:
        for save in saves:
            save.is_aside = True
            if save.copies:
                log.warning(
                    "%s: its %s is not in the history of %s, and is kept beside it. `regraft restore` fetches it too",
                    *(self.store.url, save.name, self.sender.root),
                )

    def _remove_unfinished(self, area: Area) -> None:
        """Removes the folders that an interrupted upload has left in one area of the backup.

        Those have no regraft-copy.json, and are not in the backup's index.
        """
        names = self.store.listing(area)
        named = {save.copies.get(area) for save in self.index.saves}
        for folder in {name.partition("/")[0] for name in names}:
            if f"{folder}/{COPY}" not in names and f"{area}/{folder}" not in named:
                remove_copy(self.store, f"{area}/{folder}")

    def _note(self, part: Part, key: str, sealed_as: str) -> None:
        receipt = Receipt(url=self.store.url, folder=part.folder, seal=sealed_as)
        Receipts(self.sender.root).note_in_backup(part.name, part.area, key, receipt)


def _packed(part: Part, scratch: Path) -> Path:
    with tarfile.open(scratch / REPLIES, "w") as archive:
        for name in part.files:
            archive.add(part.source / name, name)
    return scratch


def _notes_about(root: Path, name: str) -> dict[str, str]:
    """Returns the small files that are backed up with a graft, as text by path.

    They hold its scores, the reference models' scores and, for the tuned model, the result of the tuning search.
    """
    paths = [*score_files(root, name), *([result_file(root)] if name == TUNED else [])]
    return _texts_of(root, *(str(path.relative_to(root)) for path in paths))


def _texts_of(folder: Path, *names: str) -> dict[str, str]:
    return {name: (folder / name).read_text(encoding="utf-8") for name in names if (folder / name).is_file()}

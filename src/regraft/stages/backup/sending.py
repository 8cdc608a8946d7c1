"""Sends a run's parts to its backup, and removes there only the copies that others have made needless."""

import logging
import tarfile
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.checkpoints.layouts.places import trainers_folder
from regraft.checkpoints.weights.blocks import FileRecord
from regraft.core.errors import RegraftError, TransientError, explaining_os_errors
from regraft.run.attempts import read_attempts
from regraft.run.markers import RUN, Markers, lock_in
from regraft.run.resuming import prove_finite, resume_in
from regraft.run.run_file import MERGE_FILE, RUN_FILE
from regraft.run.scores import TUNED
from regraft.run.spec import GraftSpec
from regraft.run.tuned import scan_models
from regraft.run.uploads import Receipt, Uploads
from regraft.stages.backup.parts import (
    MARKS,
    OWN_WEIGHTS,
    Area,
    BackupPlan,
    Part,
    has_source,
    resume_part,
    save_key,
    text_parts,
)
from regraft.stages.destinations.copies import COPY, read_copy, remove_copy, send_copy
from regraft.stages.destinations.history import History
from regraft.stages.destinations.index import Index, Save, read_index
from regraft.stages.destinations.owner import Sender
from regraft.stages.destinations.receipts import audit_receipts
from regraft.stages.destinations.store import Store
from regraft.stages.destinations.transfer import seal

Result = TypeVar("Result")

_TEXTS_SECONDS = 300.0
LOCK = "backing-up"
REPLIES = "replies.tar"  # There is a file of replies for each passage, and a bucket bills each request.

log = logging.getLogger(__name__)


def back_up(sender: Sender, checkpoint: Checkpoint) -> str | None:
    """Sends a checkpoint to resume from, and returns where it is. None if it turns out to hold NaN or infinity."""
    with _writing(sender) as backup:
        if problem := checkpoint.why_not_resumable:
            raise TransientError(f"{checkpoint.path}: is not backed up, since {problem}. Was it deleted meanwhile?")
        if not prove_finite(checkpoint, backup.history.markers):
            return None
        url = f"{backup.store.url}/{backup.send_resumable(checkpoint)}"
    log.info("%s is backed up and verified: %s", checkpoint.name, url)
    return url


def back_up_weights(sender: Sender, name: str, spec: GraftSpec | None, undo: str) -> None:
    """Sends what gives one model's weights back, and then removes its larger copies."""
    root = sender.root
    audit_receipts(root, sender.settings, only=name)  # What stands in for a copy must still be there.
    with _writing(sender) as backup:
        plan = BackupPlan(root, scan_models(root, spec), sender.settings, undo, spec is not None)
        if name not in plan.due():
            return
        status = plan.models.get(name)
        if status and (parts := plan.parts_of(status)):
            save = backup.save_named(name, status.checkpoint.step or 0, str(save_key(status)))
            for part in (each for each in parts if not plan.receipt(each) or backup.lacks(each, save)):
                backup.send(part, save, notes=_notes_about(root, name) if part.area == "grafts" else {})
            backup.remove(save, plan.superseded(name))
            what = "weights" if has_source(status) else "graft and the undo record" if status.undo else "graft"
            log.info("backed up and verified the %s of %s", what, name)
        elif plan.was_pruned(name):
            save_there = backup.index.named(name)
            if save_there and not plan.markers.keys(name, "cleaned").isdisjoint(save_there.fingerprints):
                backup.remove(save_there, list(OWN_WEIGHTS))
        plan.markers.forget(name, *(MARKS[area] for area in plan.superseded(name)))


def back_up_texts(sender: Sender) -> None:
    """Sends the generated texts and the generator's replies, if they have changed."""
    plan = BackupPlan(sender.root, [], sender.settings)
    if parts := [part for part in text_parts(sender.root) if not plan.receipt(part)]:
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
    """A failure does not stop the run here: the stage `back up` tries again, and fails the run if it cannot either."""
    try:
        back_up_texts(sender)
    except RegraftError as error:
        log.warning("the generated texts are not backed up yet: %s", error)


def back_up_newest(sender: Sender) -> None:
    """For a machine that is about to go: the newest checkpoint first, and then the generated texts."""
    root, uploads = sender.root, Uploads(sender.root)
    while (newest := resume_in(Markers(root), find_checkpoints(root))) and not uploads.backed_up(newest):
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
        yield _Backup(sender, store, history.index, history)


@dataclass
class _Backup:
    sender: Sender
    store: Store
    index: Index
    history: History

    def save_named(self, name: str, step: int, fingerprint: str) -> Save:
        """The list's entry for a model on the disk. What belongs to another history is first set aside."""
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
            known = (each for each in self.index.saves if each.name == name and fingerprint in each.fingerprints)
            if (save := next(known, None)) is None:
                self.index.saves.append(save := Save(name=name, step=step, fingerprints=[fingerprint]))
            save.is_aside = False
        return save

    def lacks(self, part: Part, save: Save) -> bool:
        return part.area != "undo-inputs" and save.copies.get(part.area) != part.folder

    def send_resumable(self, checkpoint: Checkpoint) -> str:
        root, part = self.sender.root, resume_part(checkpoint)
        save, trainers = (
            self.save_named(part.name, checkpoint.step or 0, checkpoint.fingerprint()),
            trainers_folder(root),
        )
        markers = Markers(trainers, RUN)
        launches = {each: markers.text(RUN, "launched", each) for each in markers.keys(RUN, "launched")}
        if self._is_newest(checkpoint):
            later = (each for each in self.index.history if each.step > save.step)
            self._set_aside([each for each in later if not self.history.holds(each)])
            self.index.head = part.folder
        about = {"pointers": checkpoint.pointers, "launches": launches, "attempts": read_attempts(root)}
        self.send(part, save, notes=_texts_of(trainers, RUN_FILE) | _texts_of(root, MERGE_FILE), **about)
        if self.index.head == part.folder:
            self.history.note_head()
        self._remove_unfinished("resume")
        return part.folder

    def send(self, part: Part, save: Save, **about: object) -> None:
        store, key, earlier = self.store, part.key, save.copies.get(part.area)
        about |= {"name": part.name, "step": save.step, "save": save.fingerprints[0]}
        about["published"] = part.published and part.published[:2]
        copy = send_copy(store, part.folder, part.source, part.files, self._expected(part, save), **about)
        if part.area != "undo-inputs":
            save.copies[part.area] = part.folder
            if earlier and earlier == self.index.head:
                self.index.head = part.folder
            # An undo record stays, since an earlier graft that it belongs to may be published.
            self.index.to_remove += [earlier] if earlier and part.area != "undo" else []
            self.index.store_in(store)
        self._note(part, key, seal(store, f"{part.folder}/files", copy.files))

    def send_texts(self, part: Part) -> None:
        """An earlier copy goes only if this run has sent or fetched it, and so holds all that it held."""
        key, earlier = part.key, self.index.texts.get(part.area)
        with tempfile.TemporaryDirectory(dir=self.sender.root / ".regraft") as scratch:
            source, names = (
                (_packed(part, Path(scratch)), [REPLIES]) if part.area == "replies" else (part.source, part.files)
            )
            copy = send_copy(self.store, part.folder, source, names, {}, name=part.name)
        if earlier and earlier in Uploads(self.sender.root).backup_folders(part.name, MARKS[part.area]):
            self.index.to_remove.append(earlier)
        self.index.texts[part.area] = part.folder
        self.index.store_in(self.store)
        self._note(part, key, seal(self.store, f"{part.folder}/files", copy.files))

    def remove(self, save: Save, areas: list[Area]) -> None:
        """The copy to resume from stays in any case."""
        needless = [area for area in areas if area in save.copies and save.copies[area] != self.index.head]
        self.index.to_remove += [save.copies.pop(area) for area in needless]
        if self.index.to_remove:
            self.index.store_in(self.store)

    def _is_newest(self, checkpoint: Checkpoint) -> bool:
        """True if the checkpoint takes the place of the copy to resume from."""
        if (head := self.index.head_save) is None or (checkpoint.step or 0) >= head.step:
            return True
        if not self.history.holds(head):  # The user has removed it, or set it aside.
            resume = resume_in(self.history.markers, find_checkpoints(self.sender.root))
            return resume is not None and resume.name == checkpoint.name
        on_disk = self.history.on_disk[head.name].checkpoint  # The first release copied one with NaN too.
        return not on_disk.why_incomplete and not prove_finite(on_disk, self.history.markers)

    def _expected(self, part: Part, save: Save) -> Mapping[str, FileRecord]:
        """Weights that a failing disk has changed must not take the place of their sound copy."""
        earlier = save.copies[save.weights_area] if save.weights_area else None
        if part.area not in OWN_WEIGHTS or earlier is None or not self.store.size(f"{earlier}/{COPY}"):
            return part.expected
        weights = self.history.on_disk[part.name].checkpoint.weight_files
        return {name: each for name, each in read_copy(self.store, earlier).files.items() if name in weights}

    def _set_aside(self, saves: list[Save]) -> None:
        for save in saves:
            save.is_aside = True
            if save.copies:
                log.warning(
                    "%s: its %s is not in the history of %s, and is kept beside it. `regraft restore` fetches it too",
                    *(self.store.url, save.name, self.sender.root),
                )

    def _remove_unfinished(self, area: Area) -> None:
        """Removes what an interrupted upload has left: a folder without a record, which the list does not name."""
        names = self.store.listing(area)
        named = {save.copies.get(area) for save in self.index.saves}
        for folder in {name.partition("/")[0] for name in names}:
            if f"{folder}/{COPY}" not in names and f"{area}/{folder}" not in named:
                remove_copy(self.store, f"{area}/{folder}")

    def _note(self, part: Part, key: str, sealed_as: str) -> None:
        receipt = Receipt(self.store.url, part.folder, sealed_as)
        Uploads(self.sender.root).note_backed_up(part.name, MARKS[part.area], key, receipt)


def _packed(part: Part, scratch: Path) -> Path:
    with tarfile.open(scratch / REPLIES, "w") as archive:
        for name in part.files:
            archive.add(part.source / name, name)
    return scratch


def _notes_about(root: Path, name: str) -> dict[str, str]:
    """A model's scores, and for the tuned model the search that it won."""
    scores = root.glob(".regraft/scores-v1/*.json")
    names = [str(path.relative_to(root)) for path in scores if path.stem == name or path.stem.startswith("reference-")]
    return _texts_of(root, *names, *([".regraft/tune-v1/result.json"] if name == TUNED else []))


def _texts_of(folder: Path, *names: str) -> dict[str, str]:
    return {name: (folder / name).read_text(encoding="utf-8") for name in names if (folder / name).is_file()}

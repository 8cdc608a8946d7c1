"""Mirrors the resume checkpoint and the undo records, and restores a run. A copy's record goes last."""

import logging
import os
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from regraft.errors import InputError, TransientError, explaining_os_errors
from regraft.formatting import size_text
from regraft.layouts.checkpoint import Checkpoint
from regraft.layouts.discovery import find_checkpoints
from regraft.layouts.places import FILE_SUFFIX, trainers_folder
from regraft.publish.owner import Sender
from regraft.publish.records import Record, read_record
from regraft.publish.store import Store
from regraft.publish.transfer import fetch, put_small, reaching, seal, send
from regraft.rundir.attempts import AttemptRecord, read_attempts, write_attempts
from regraft.rundir.claim import set_aside
from regraft.rundir.markers import RUN, Markers, lock_in, trainer_lock
from regraft.rundir.resuming import prove_finite, resume_in
from regraft.rundir.scan import scan_one
from regraft.rundir.uploads import Receipt, Uploads, files_key, undo_files
from regraft.storage import free_bytes, hidden_sibling, leaves_folder, replace_file, sync, sync_folders, tree_bytes
from regraft.weights.blocks import FileRecord, record_of_file

LOCK = "backing-up"
COPY = "regraft-copy.json"
_RESUME, _UNDO = "resume", "undo"

log = logging.getLogger(__name__)


def _relative(name: str) -> str:
    if leaves_folder(name):
        raise ValueError("leaves its folder")
    return name


RelativeName = Annotated[str, AfterValidator(_relative)]


class Copy(Record):
    name: RelativeName
    files: dict[RelativeName, FileRecord]
    times: dict[str, int]  # In nanoseconds. A graft's fingerprint of its checkpoint includes them.
    step: int = 0
    pointers: dict[RelativeName, str] = {}
    launches: dict[RelativeName, str] = {}  # From the markers: a resumed run is exact only with the same batch.
    attempts: list[AttemptRecord] = []

    @property
    def written_ns(self) -> int:
        return min(self.times.values(), default=0)

    @property
    def size(self) -> int:
        return sum(record.size for record in self.files.values())


def copy_files(
    store: Store, area: str, source: Path, names: Collection[str], label: str = "", **about: object
) -> tuple[str, Copy]:
    """Returns the copy's folder, which is new whenever a file is, so that no whole copy is ever written over."""
    with explaining_os_errors(source):
        key = files_key(source, names)
        files = {name: record_of_file(source / name) for name in sorted(names)}
        times = {name: (source / name).stat().st_mtime_ns for name in files}
    folder = f"{area}/{label or source.name}.{key}"
    send(store, f"{folder}/files", source, files)
    if files_key(source, names) != key:
        raise TransientError(f"{source}: changed while it was copied. Is something writing it?")
    copy = Copy.model_validate({"name": label or source.name, "files": files, "times": times, **about})
    put_small(store, {f"{folder}/{COPY}": copy.to_bytes()})
    return folder, copy


def back_up(sender: Sender, checkpoint: Checkpoint) -> str | None:
    """Returns where the copy is. None if the checkpoint turns out to have diverged, and so is not the one."""
    root, url = sender.root, sender.settings.backup
    assert url
    with explaining_os_errors(root), lock_in(root, LOCK, root), sender.claiming(url) as store:
        if problem := checkpoint.why_not_resumable:
            raise TransientError(f"{checkpoint.path}: is not backed up, since {problem}. Was it deleted meanwhile?")
        markers, earlier = Markers(root), _copies(store)
        names = {copy.name for copy in earlier.values() if copy.step > (checkpoint.step or 0)}
        for passed_over in (each for each in find_checkpoints(root) if each.name in names and not each.why_incomplete):
            prove_finite(passed_over, markers)
        if not prove_finite(checkpoint, markers):
            return None
        if (newest := _newest(earlier, markers)) and newest[1].step > (checkpoint.step or 0):
            raise InputError(
                f"{url}: holds {newest[1].name}, which is newer than {checkpoint.name}. "
                "Is the run going on elsewhere? `regraft run` fetches it."
            )
        key, trainers = files_key(checkpoint.folder, checkpoint.files), Markers(checkpoint.path.parent, RUN)
        launches = {each: trainers.text(RUN, "launched", each) for each in trainers.keys(RUN, "launched")}
        about: dict[str, object] = {"step": checkpoint.step, "pointers": checkpoint.pointers, "launches": launches}
        about["attempts"] = read_attempts(root)
        folder, copy = copy_files(store, _RESUME, checkpoint.folder, checkpoint.files, checkpoint.name, **about)
        staying = [folder]
        for other, each in (item for item in earlier.items() if item[1].files != copy.files):
            if each.written_ns > max(copy.times.values()) and not _has_diverged(other, each, markers):
                log.warning("%s/%s was written after %s, so it stays. Is it another run's?", url, other, copy.name)
                staying.append(other)
        there = (f"{_RESUME}/{name}" for name in store.listing(_RESUME))
        older = [name for name in there if not name.startswith(tuple(f"{each}/" for each in staying))]
        # A record must not outlive its files.
        store.change({}, sorted(older, key=lambda name: not name.endswith(COPY)))
        receipt = Receipt(url, folder, seal(store, f"{folder}/files", copy.files))
        Uploads(root).note_backed_up(checkpoint.name, key, receipt)
    log.info("%s is backed up and verified: %s/%s", checkpoint.name, url, folder)
    return f"{url}/{folder}"


def back_up_undo_record(sender: Sender, checkpoint: Checkpoint) -> None:
    """None is ever removed there: with a published graft, it gives back a checkpoint that is on no disk."""
    root, url = sender.root, sender.settings.backup
    assert url
    with explaining_os_errors(root), lock_in(root, LOCK, root), sender.claiming(url) as store:
        for status in Uploads(root).undo_to_back_up([scan_one(checkpoint, Markers(root), None)]):
            assert status.undo
            key = files_key(status.undo, names := undo_files(status))
            folder, copy = copy_files(store, f"{_UNDO}/{status.name}", status.undo, names)
            receipt = Receipt(url, folder, seal(store, f"{folder}/files", copy.files))
            Uploads(root).note_undo_backed_up(status.name, key, receipt)
            log.info("the undo record of %s is backed up and verified: %s/%s", status.name, url, folder)


def _copies(store: Store) -> dict[str, Copy]:
    """By folder."""
    folders = [
        f"{_RESUME}/{name.partition('/')[0]}" for name in store.listing(_RESUME) if name.partition("/")[2] == COPY
    ]
    copies = {folder: copy for folder in folders if (copy := read_record(store, f"{folder}/{COPY}", Copy))}
    if folders and not copies:  # Starting afresh would end in deleting what may be a whole checkpoint.
        raise InputError(f"{store.url}/{folders[0]}/{COPY}: is damaged. Fetch the files beside it, and remove it.")
    return copies


def _newest(copies: dict[str, Copy], markers: Markers) -> tuple[str, Copy] | None:
    sound = (each for each in copies.items() if not _has_diverged(*each, markers))
    return max(sound, key=lambda each: each[1].step, default=None)


def _has_diverged(folder: str, copy: Copy, markers: Markers) -> bool:
    """The first release copied such a checkpoint too."""
    return folder.rpartition(".")[2] in markers.keys(copy.name, "diverged")


def copy_to_restore(store: Store, root: Path) -> tuple[str, Copy] | None:
    """The backup, if it is ahead of the disk."""
    markers = Markers(root)
    newest, resume = _newest(_copies(store), markers), resume_in(markers, find_checkpoints(root))
    return newest if newest and (resume is None or newest[1].step > (resume.step or 0)) else None


def restore(sender: Sender) -> str | None:
    """The name of the checkpoint that was fetched, if any."""
    root, url = trainers_folder(sender.root), sender.settings.backup
    with explaining_os_errors(root):
        root.mkdir(parents=True, exist_ok=True)
        with lock_in(root, trainer_lock(), root):
            sender.adopt()
            if url is None:
                return None
            with reaching(url) as store:
                if (found := copy_to_restore(store, sender.root)) is None:
                    return None
                folder, copy = found
                log.info("fetching %s, %s, from %s", copy.name, size_text(copy.size), url)
                draft = _fetched(store, folder, copy, root)
            for key, text in copy.launches.items():
                Markers(root).mark(RUN, "launched", key, text)
            set_aside(root, [each for each in find_checkpoints(root) if each.name == copy.name])
            if copy.attempts:
                write_attempts(root, copy.attempts)
            for name, text in copy.pointers.items():
                replace_file(root / name, text.encode())
            place = root if [*copy.files] == [file := copy.name + FILE_SUFFIX] else root / copy.name
            if place == root:
                (draft / file).rename(root / file)
                draft.rmdir()
            else:
                draft.rename(place)
            sync(root)
            Uploads(sender.root).note_backed_up(copy.name, files_key(place, copy.files), Receipt(url, folder, ""))
    return copy.name


def _fetched(store: Store, folder: str, copy: Copy, root: Path) -> Path:
    """A hidden folder, in which an interrupted restore's finished files are found again."""
    draft = hidden_sibling(root / copy.name, "restoring")
    if (needed := copy.size - tree_bytes(draft)) > (free := free_bytes(root)):
        raise InputError(f"{root}: {copy.name} needs {size_text(needed)}, and {size_text(free)} is free. Make room.")
    for name, record in copy.files.items():
        path = draft / name
        if not path.is_file() or record_of_file(path) != record:
            fetch(store, f"{folder}/files/{name}", record, path)
            if record_of_file(path) != record:
                raise TransientError(
                    f"{store.url}/{folder}/files/{name}: is missing, or does not match {COPY}. "
                    "Restore it from the store's own versions, or name a new destination to start afresh."
                )
        if time := copy.times.get(name):
            os.utime(path, ns=(time, time))
    sync_folders(draft)
    return draft

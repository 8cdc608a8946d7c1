"""Fetches a run from its backup: first what training needs, and then every other checkpoint."""

import json
import logging
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.checkpoints.layouts.model_files import GRAFT_FOLDER
from regraft.checkpoints.layouts.places import FILE_SUFFIX, JOURNAL, graft_of, trainers_folder
from regraft.checkpoints.layouts.registry import fingerprint
from regraft.core.errors import DamagedOutputError, InputError, RegraftError, explaining_os_errors, together
from regraft.core.formatting import size_text
from regraft.core.keys import literal_key
from regraft.core.storage import hidden_sibling, json_bytes, replace_file, sync
from regraft.data.settings import SYNTHETIC
from regraft.graft.manifest import MANIFEST, InputRecord, Manifest, parse_manifest, read_manifest
from regraft.graft.undo.inputs import INPUTS, LISTING, copies_in, mark_of, without_a_copy
from regraft.graft.undo.record import graft_hash, read_record, record_folder, records_of
from regraft.graft.verify import changed_files
from regraft.run.attempts import Launches, write_attempts
from regraft.run.claim import SET_ASIDE, set_aside
from regraft.run.locks import lock_in, trainer_lock
from regraft.run.marks import Marks
from regraft.run.model import CheckpointModel
from regraft.run.record import RUN, changing
from regraft.run.run_file import MERGE_FILE, RUN_FILE
from regraft.run.scores import TUNED
from regraft.run.tuned import relink_best
from regraft.stages.backup.parts import Part, receipt_for, text_parts
from regraft.stages.backup.sending import REPLIES
from regraft.stages.destinations.copies import Copy, fetch_copy, fetch_files, read_copy
from regraft.stages.destinations.history import History, restored_key
from regraft.stages.destinations.index import REST, Save, copies_in_area, read_index
from regraft.stages.destinations.json_files import read_json_file
from regraft.stages.destinations.owner import OWNER, Owner, Sender
from regraft.stages.destinations.receipts import Area, BackedUp, Receipt, Receipts, expect
from regraft.stages.destinations.settings import PublishSettings
from regraft.stages.destinations.store import Store, inside
from regraft.stages.destinations.transfer import reaching, read_small

LOCK = "restoring"

log = logging.getLogger(__name__)


def copy_to_restore(store: Store, root: Path) -> Copy | None:
    """Returns the backup's newest checkpoint if the local run is behind it, and else None.

    Raises if the backup was written by another copy of the run, which has trained on separately.
    """
    history = History(store, read_index(store), root)
    if history.is_behind:
        return read_copy(store, history.index.head)
    history.require_head()
    return None


def restore(sender: Sender, *, only_texts: bool = False) -> str | None:
    """Fetches the generated texts and the checkpoint to resume from out of the backup.

    Returns the name of the checkpoint, or None if none was fetched.
    """
    folder, url = trainers_folder(sender.root), sender.settings.backup
    with explaining_os_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with lock_in(folder, trainer_lock(), folder):
            sender.adopt()
            if url is None:
                return None
            with reaching(url) as store:
                restoring = _Restoring.of(store, sender.root, sender.settings)
                restoring.fetch_texts()
                return None if only_texts else restoring.fetch_head()


def restore_the_rest(sender: Sender) -> None:
    """Fetches the older checkpoints, while training goes on."""
    root, url = sender.root, sender.settings.backup
    assert url
    with explaining_os_errors(root), lock_in(root, LOCK, root), reaching(url) as store:
        _Restoring.of(store, root, sender.settings).fetch_older()


def restore_everything(root: Path, settings: PublishSettings) -> list[Path]:
    """Fetches a whole run for `regraft restore`, and returns the folders of the models that it fetched.

    It needs no config and no model, and changes nothing in the backup.
    """
    url, folder = str(settings.backup), trainers_folder(root)
    with explaining_os_errors(root), reaching(url) as store:
        if (owner := read_json_file(store, OWNER, Owner)) is None:
            raise InputError(f"{url}: has no {OWNER}, so it is no backup. Name what the run had as publish.backup.")
        folder.mkdir(parents=True, exist_ok=True)
        with lock_in(folder, trainer_lock(), folder), lock_in(root, LOCK, root):
            restoring = _Restoring.of(store, root, settings)
            history = restoring.history
            if history.on_disk and not any(map(history.holds, reversed(history.index.history))):
                raise InputError(f"{root}: holds another run than {url} does. Restore into an empty folder.")
            expect(root, run_id=owner.run)
            restoring.fetch_texts()
            restoring.fetch_head()
            restoring.fetch_older(with_those_aside=True)
    return restoring.fetched


@dataclass
class _Restoring:
    """Fetches a run's files from an open backup into the run's folder, and lists what it has fetched."""

    store: Store
    history: History
    settings: PublishSettings
    fetched: list[Path]

    @classmethod
    def of(cls, store: Store, root: Path, settings: PublishSettings) -> "_Restoring":
        expect(root, backup=literal_key(store.url))
        return cls(store, History(store, read_index(store), root), settings, [])

    @property
    def root(self) -> Path:
        return self.history.root

    def fetch_texts(self) -> None:
        """Fetches the generated texts and the generator's replies from the backup.

        Local texts are replaced only if they are unchanged since this run backed them up, and the backup has newer
        ones.
        """
        receipts, on_disk = Receipts(self.root), {part.area: part for part in text_parts(self.root)}
        for area, folder in self.history.index.texts.items():
            place = trainers_folder(self.root) / (JOURNAL if area == "replies" else SYNTHETIC)
            receipt = receipt_for(on_disk[area], receipts) if area in on_disk else None
            if (receipt and receipt.folder == folder) or (area == "synthetic" and area in on_disk and not receipt):
                continue
            log.info("fetching %s from %s", "the generator's replies" if area == "replies" else place, self.store.url)
            draft = hidden_sibling(place, "restoring")
            fetch_copy(self.store, folder, draft)
            if area == "replies":
                _unpack(draft)
            _merge_into(place, draft, appending=area == "replies")
            if area == "synthetic" or area not in on_disk:
                self._note(next(part for part in text_parts(self.root) if part.area == area), folder)
        if "replies" not in self.history.index.texts and "replies" not in on_disk:
            self._fetch_replies_of_release_1()

    def fetch_head(self) -> str | None:
        """Fetches the checkpoint to resume from if the disk is behind, and returns its name."""
        history, trainers = self.history, trainers_folder(self.root)
        if not history.is_behind:
            history.require_head()
            return None
        head = history.index.head_save
        assert head
        expect(self.root, is_restoring=True)
        copy = self._fetch_source(head, "resume", trainers, is_head=True)
        history.note_head()
        return copy.name

    def fetch_older(self, *, with_those_aside: bool = False) -> None:
        """Fetches every model in the backup that the disk lacks.

        If one cannot be fetched, the rest still are, and the errors are raised at the end.
        """
        history, errors = History(self.store, self.history.index, self.root), list[BaseException]()
        for number, save in reversed(list(enumerate(history.index.saves, 1))):
            model = history.on_disk.get(save.name)
            has_files = isinstance(model, CheckpointModel) and model.facts.saved
            is_another = model and (has_files or model.manifest) and not history.holds(save)
            try:
                if not (save.is_aside or is_another):
                    self._fetch_save(save, self.root)
                    self._fetch_outputs(save)
                elif with_those_aside and not history.holds(save):
                    self._fetch_save(save, self.root / SET_ASIDE / f"from-backup-{number}")
            except RegraftError as error:
                if isinstance(error, _GraftNotCopiedError) and not with_those_aside:
                    log.warning("%s", error)  # No later try could fetch it, and the run does not need it.
                else:
                    errors.append(error)
        relink_best(self.root, None)
        if errors:
            raise together(errors)
        expect(self.root, is_restoring=False)

    def _fetch_save(self, save: Save, root: Path) -> None:
        trainers = trainers_folder(root)
        graft = root / TUNED if save.name == TUNED else graft_of(root, save.name)
        own = save.weights_area
        on_disk = next((checkpoint for checkpoint in find_checkpoints(root) if checkpoint.name == save.name), None)
        if on_disk and not on_disk.why_incomplete:
            return
        has_graft_there = "grafts" in save.copies or "undo" in save.copies
        if own and not (on_disk and (has_graft_there or graft.exists())):
            set_aside(trainers, [on_disk] if on_disk else [])
            self._fetch_source(save, own, trainers)
        elif has_graft_there:
            self._fetch_cleaned(save, graft, trainers / save.name)

    def _fetch_source(self, save: Save, area: Area, trainers: Path, *, is_head: bool = False) -> Copy:
        """Fetches a checkpoint's own files."""
        folder, draft = save.copies[area], hidden_sibling(trainers / save.name, "restoring")
        copy = read_copy(self.store, folder)
        log.info("fetching %s, %s, from %s", save.name, size_text(copy.size), self.store.url)
        fetch_files(self.store, f"{folder}/files", copy.files, copy.times, draft)
        if is_head:
            self._prepare_to_resume(copy, trainers)
        is_one_file = [*copy.files] == [save.name + FILE_SUFFIX]
        path, fetched = trainers / save.name, draft
        if is_one_file:
            path, fetched = (top / (save.name + FILE_SUFFIX) for top in (trainers, draft))
        if trainers == trainers_folder(self.root):
            with changing(self.root, save.name, BackedUp) as entry:
                entry.restored_as.append(restored_key(fingerprint(fetched), save.fingerprints[0]))
            self._note(Part(area, save.name, draft, list(copy.files)), folder)
        fetched.rename(path)
        if is_one_file:
            draft.rmdir()
        sync(trainers)
        self.fetched.append(path)
        return copy

    def _prepare_to_resume(self, copy: Copy, trainers: Path) -> None:
        if copy.launches:
            with changing(trainers, RUN, Launches) as launches:
                launches.batches |= copy.launches
        set_aside(trainers, [checkpoint for checkpoint in find_checkpoints(trainers) if checkpoint.name == copy.name])
        if copy.attempts:
            write_attempts(trainers, copy.attempts)
        for name, text in copy.pointers.items():
            replace_file(trainers / name, text.encode())
        if RUN_FILE in copy.notes:
            replace_file(trainers / RUN_FILE, self._with_todays_folders(copy.notes[RUN_FILE]))
        if MERGE_FILE in copy.notes:
            replace_file(self.root / MERGE_FILE, copy.notes[MERGE_FILE].encode())

    def _with_todays_folders(self, run_file: str) -> bytes:
        """Returns the backed-up regraft-run.json with `merge.out` set for this machine.

        The stored value was a folder on the machine that made the backup.
        """
        content = json.loads(run_file)
        is_apart = self.root != trainers_folder(self.root)
        content["settings"].setdefault("merge", {})["out"] = str(self.root) if is_apart else None
        return json_bytes(content)

    def _fetch_cleaned(self, save: Save, graft: Path, checkpoint: Path) -> None:
        """Fetches what is missing of a cleaned-up checkpoint: its graft, its undo record, and the record's inputs."""
        drafts = hidden_sibling(self.root / f"{save.name}-{save.fingerprints[0][:12]}", "restoring")
        moves = self._fetch_drafts(save, graft, drafts)
        is_in_the_run = graft in (graft_of(self.root, save.name), self.root / TUNED)
        if is_in_the_run and moves and save.name != TUNED:
            Marks(self.root).mark(save.name, "cleaned", *save.fingerprints)
        for area, place in moves.items():
            place.parent.mkdir(parents=True, exist_ok=True)
            (drafts / area).rename(place)
            sync(place.parent)
            if is_in_the_run and area in save.copies:
                self._note_with_scores(save, area, place)
        if "others" in save.copies and moves:
            fetch_copy(self.store, save.copies["others"], drafts / "others")
            _merge_into(checkpoint, drafts / "others", appending=False)
        with suppress(OSError):
            drafts.rmdir()
        if moves:
            self.fetched.append(graft if save.name == TUNED else checkpoint)

    def _fetch_drafts(self, save: Save, graft: Path, drafts: Path) -> dict[Area, Path]:
        """Fetches a checkpoint's graft and undo record into the temporary folder `drafts`, if the disk lacks them.

        Returns the final path of each, by its area in the backup.
        """
        moves, wanted = dict[Area, Path](), None
        if "undo" in save.copies:
            files = read_copy(self.store, save.copies["undo"]).files
            record_in = next((folder for folder in records_of(graft) if not changed_files(folder, files)), None)
            if record_in is None:
                fetch_copy(self.store, save.copies["undo"], record_in := drafts / "undo")
            record = read_record(record_in)
            self._fetch_inputs(without_a_copy(record.inputs, copies_in(self.root)))
            wanted = record.graft
        if not graft.exists():
            log.info("fetching the graft of %s from %s", save.name, self.store.url)
            self._fetch_graft(save, wanted, drafts / "grafts")
            moves["grafts"] = graft
        if (drafts / "undo").is_dir():
            manifest = read_manifest(drafts / "grafts" if moves else graft)
            place = record_folder(graft, manifest)
            if graft_hash(manifest) == wanted and not _is_sound(place):
                shutil.rmtree(place, ignore_errors=True)
                moves["undo"] = place
            else:  # The graft has been made again since it was backed up, and has a record of its own.
                shutil.rmtree(drafts / "undo")
        return moves

    def _note_with_scores(self, save: Save, area: Area, place: Path) -> None:
        """Records that a graft or undo record which was just fetched has a copy in the backup, so it is not sent again.

        It also writes the score files that were backed up with it, unless ROOT has them already.
        """
        copy = read_copy(self.store, save.copies[area])
        published = Receipt(url=copy.published[0], folder=copy.published[1]) if copy.published else None
        self._note(Part(area, save.name, place, list(copy.files), published=published), save.copies[area])
        for name, text in copy.notes.items():
            if not (self.root / name).exists():
                replace_file(self.root / name, text.encode())

    def _fetch_outputs(self, save: Save) -> None:
        """Fetches the files that stages wrote for a model. A file that is on the disk already stays as it is."""
        if (folder := save.copies.get("outputs")) is None:
            return
        copy = read_copy(self.store, folder)
        if missing := {name: file for name, file in copy.files.items() if not (self.root / name).exists()}:
            draft = hidden_sibling(self.root / f"{save.name}-outputs", "restoring")
            fetch_files(self.store, f"{folder}/files", missing, copy.times, draft)
            _merge_into(self.root, draft, appending=False)

    def _fetch_graft(self, save: Save, wanted: str | None, draft: Path) -> None:
        """Fetches a graft, from the backup or from where it was published.

        `wanted` is the hash of the graft that the checkpoint's undo record belongs to.
        """
        if "grafts" in save.copies:
            copy = fetch_copy(self.store, save.copies["grafts"], draft)
            manifest, place, time = read_manifest(draft), copy.published, copy.times[MANIFEST]
            missing = {name: file for name, file in manifest.files.items() if name not in copy.files}
        else:
            place, manifest = self._graft_of_release_1(save, wanted)
            missing, time = manifest.files, read_copy(self.store, save.copies["undo"]).written_ns
            replace_file(draft / MANIFEST, manifest.to_bytes())
        if missing and place:
            url, folder = place
            if self.settings.to and url.startswith("/") and not Path(url).exists():  # It is mounted elsewhere here.
                url = self.settings.to
            with reaching(url) as published:
                fetch_files(published, folder, missing, dict.fromkeys(missing, time), draft)

    def _graft_of_release_1(self, save: Save, wanted: str | None) -> tuple[tuple[str, str], Manifest]:
        """Returns the location and manifest of a graft whose undo record release 0.1 backed up without the graft.

        It looks among the published grafts, and among the files that were copied just before a machine was released.
        """
        for url, folder in self._places_of_release_1(save.name):
            with reaching(url) as store:
                raw = read_small(store, inside(folder, MANIFEST))
            if raw and graft_hash(manifest := parse_manifest(raw, inside(url, folder))) == wanted:
                return (url, folder), manifest
        raise _GraftNotCopiedError(
            f"{self.store.url}: holds the undo record of {save.name}, and not its graft. "
            "If the graft was published, name that destination: `regraft restore BACKUP ROOT --published TO`."
        )

    def _places_of_release_1(self, name: str) -> Iterator[tuple[str, str]]:
        if to := self.settings.to:
            with reaching(to) as store:
                folders = [entry for entry in store.entries() if name in (entry, entry.rpartition(".")[0])]
            yield from ((to, folder) for folder in folders)
        for folder, copy in copies_in_area(self.store, REST):
            if copy.name == name:
                yield self.store.url, f"{folder}/files" + (f"/{GRAFT_FOLDER}" if MANIFEST not in copy.files else "")

    def _fetch_replies_of_release_1(self) -> None:
        """Fetches the generator's replies from a backup that release 0.1 wrote.

        That release copied them only before it released the machine, with the rest of `.regraft`.
        """
        prefix, place = f"{Path(JOURNAL).name}/", trainers_folder(self.root) / JOURNAL
        for folder, copy in copies_in_area(self.store, REST)[::-1]:
            files = {name.removeprefix(prefix): file for name, file in copy.files.items() if name.startswith(prefix)}
            if files and not place.exists():
                fetch_files(
                    self.store, f"{folder}/files/{prefix[:-1]}", files, {}, draft := hidden_sibling(place, "restoring")
                )
                _merge_into(place, draft, appending=True)

    def _fetch_inputs(self, needed: dict[str, InputRecord]) -> None:
        marks = set(map(mark_of, needed.values()))
        for folder, copy in copies_in_area(self.store, INPUTS) if marks else ():
            if not marks.isdisjoint(copy.files):
                log.info("fetching an input of the undo records, %s, from %s", size_text(copy.size), self.store.url)
                place = self.root / INPUTS / copy.name
                fetch_copy(self.store, folder, draft := hidden_sibling(place, "restoring"))
                _merge_into(place, draft, appending=False, last=LISTING)
                self._note(Part(INPUTS, copy.name, place, list(copy.files)), folder)

    def _note(self, part: Part, folder: str) -> None:
        Receipts(self.root).note_in_backup(part.name, part.area, part.key, Receipt(url=self.store.url, folder=folder))


class _GraftNotCopiedError(InputError):
    """The backup has a checkpoint's undo record, and its graft was never sent anywhere that is known."""


def _is_sound(record: Path) -> bool:
    with suppress(DamagedOutputError):
        return not changed_files(record, read_record(record).files)
    return False


def _unpack(draft: Path) -> None:
    with tarfile.open(draft / REPLIES) as archive:
        archive.extractall(draft, filter="data")
    (draft / REPLIES).unlink()


def _merge_into(place: Path, draft: Path, *, appending: bool, last: str = "") -> None:
    """Moves the files of the temporary folder `draft` into `place`.

    With `appending`, a file that is in both keeps the lines of both. The file named `last` is moved last.
    """
    if not place.exists():
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(draft, place)
    else:
        for path in sorted(
            (found for found in draft.rglob("*") if found.is_file()), key=lambda file: file.name == last
        ):
            (target := place / path.relative_to(draft)).parent.mkdir(parents=True, exist_ok=True)
            if appending and target.exists():
                lines = dict.fromkeys([*path.read_bytes().splitlines(), *target.read_bytes().splitlines()])
                path.write_bytes(b"\n".join(lines))
            shutil.move(path, target)
        shutil.rmtree(draft)
    sync(place.parent)

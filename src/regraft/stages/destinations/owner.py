"""Decides which run a destination belongs to.

Two runs that shared a destination would replace each other's files, or resume from them.
"""

import os
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.core.errors import InputError, UsageError
from regraft.core.formatting import few
from regraft.core.keys import fits, literal_key
from regraft.run.context import RunContext
from regraft.run.locks import lock_in
from regraft.run.run_file import read_run_settings
from regraft.run.scan import scan
from regraft.stages.destinations.history import History
from regraft.stages.destinations.index import INDEX, read_index
from regraft.stages.destinations.json_files import JsonFile, read_json_file
from regraft.stages.destinations.lease import place_key, refuse_if_in_use
from regraft.stages.destinations.receipts import destinations_of, expect
from regraft.stages.destinations.settings import PublishSettings, publish_settings
from regraft.stages.destinations.store import Store
from regraft.stages.destinations.transfer import put_small, reaching

OWNER = "regraft-owner.json"
_NOBODYS = ("README.md", "lost+found")  # A destination that holds only these counts as empty.
_NOT_IN_VERSION_1 = ("data.settings", "train.weights_dtype")  # Parts of the fingerprint.
_NEW_DESTINATION = "For a new run, name a new destination."

RunFingerprint = dict[str, str]  # What tells one run's training from another's, on any machine.


class Owner(JsonFile):
    format_version: int = 2
    run: str
    traits: RunFingerprint
    root: str = ""  # In a backup: where the run was when it last wrote.
    place: str = ""  # In any destination: a hash of the run's folder.


@dataclass(frozen=True)
class Sender:
    """A run in its role as uploader: it checks and claims the destinations that it publishes and backs up to.

    A destination recognises the run by its id or, if the local disk is empty, by the fingerprint of its training.
    """

    root: Path
    settings: PublishSettings
    fingerprint: RunFingerprint | None = None  # None unless this command trains.

    @classmethod
    def of(cls, context: RunContext) -> "Sender":
        return cls(context.root, publish_settings(context.stages), context.run_fingerprint)

    def check(self, url: str, restart: bool = False) -> None:
        """Raises unless the upload destination `url` can be written, and is either unused or belongs to this run."""
        if url.startswith("/") and Path(url).resolve().is_relative_to(self.root.resolve()):
            raise UsageError(f"{url}: lies in the run's own folder. Name a destination outside it.")
        with self._reaching(url) as store:
            self._owner(store, restart)
            store.prove_writable()

    def adopt(self) -> None:
        """Marks every destination as this run's before training starts.

        If the local disk is empty, the run takes the id of the run in the backup, and so continues it.
        """
        for url in reversed(self.settings.destinations):  # The backup is first, since only it can vouch for a run.
            with self._reaching(url) as store:
                self._claim(store, is_about_to_write=False)

    @contextmanager
    def claiming(self, url: str) -> Iterator[Store]:
        with self._reaching(url) as store:
            self._claim(store, is_about_to_write=True)
            yield store

    def _reaching(self, url: str) -> AbstractContextManager[Store]:
        """Opens a destination. A backup holds the run's texts and its local paths, so it is never public."""
        return reaching(url, self.settings.private or url == self.settings.backup)

    def _claim(self, store: Store, *, is_about_to_write: bool) -> None:
        is_backup = store.url == self.settings.backup
        with lock_in(self.root, "identity", self.root, wait=True):
            owner = self._owner(store)
            # With no backup nothing is restored, so an empty disk starts a new run, which takes the destination over.
            run = owner.run if owner and is_backup else destinations_of(self.root).run_id
            expect(self.root, run_id=(run := run or self._run_in_backup() or uuid.uuid4().hex))
            ours = Owner(run=run, traits=self.fingerprint or {}, place=place_key(self.root))
            ours.root = str(self.root) if is_backup else ""
            if owner and not self.fingerprint:
                ours.traits, ours.format_version = owner.traits, owner.format_version
            is_taken_over = (
                owner is None or owner.run != run or bool(self.fingerprint and _changed(self.fingerprint, owner))
            )
            if ours != owner and (is_about_to_write or is_taken_over):
                put_small(store, {OWNER: ours.to_bytes()})

    def forget_settings(self, store: Store) -> None:
        """Removes the training settings from the backup's regraft-owner.json, when another trainer's run takes it over.

        No config then matches the backup, so none resumes from it by mistake.
        """
        if not self.fingerprint and (owner := read_json_file(store, OWNER, Owner)):
            put_small(store, {OWNER: owner.model_copy(update={"traits": {}}).to_bytes()})

    def _owner(self, store: Store, restart: bool = False) -> Owner | None:
        """Returns the run that a destination belongs to, or None if the destination is unused.

        Raises if it belongs to another run, or holds unknown files.
        """
        refuse_if_in_use(store, self.root)
        owner = read_json_file(store, OWNER, Owner)
        if owner is None:
            if strangers := self._contents(store):
                raise InputError(
                    f"{store.url}: holds files that are not known as this run's ({few(strangers)}). "
                    "Name an empty destination, such as a folder inside it."
                )
            return None
        if restart:
            raise InputError(f"{store.url}: holds the run that --restart would set aside. {_NEW_DESTINATION}")
        is_known = owner.run == destinations_of(self.root).run_id
        if self.fingerprint and not find_checkpoints(self.root):
            self._check_empty_disk(store, owner, is_known)
        elif not is_known and owner.run != self._run_in_backup():
            raise InputError(f"{store.url}: holds another run than the one in {self.root}. {self._ways_on(store)}")
        if store.url == self.settings.backup and (original := self._original(owner, store.url)):
            raise InputError(
                f"{store.url}: is the backup of {original}, of which {self.root} is a copy. Each would replace the "
                f"other's. Name a new publish.backup for the copy; or, if the run has moved, rename {original}."
            )
        return owner

    def _check_empty_disk(self, store: Store, owner: Owner, is_known: bool) -> None:
        """Raises unless a run with no local checkpoint has the training settings of the run in the destination.

        The run's id outlives `rm -r ROOT/*`, so the id alone does not show that this is still the same run.
        """
        assert self.fingerprint
        has_trained = not {*self._contents(store)} <= {"synthetic", "replies", OWNER, INDEX}
        if is_known and not has_trained:
            return
        if changed := _changed(self.fingerprint, owner):
            values = (
                f"{key} {owner.traits.get(key, 'unset')}, not {self.fingerprint.get(key, 'unset')}" for key in changed
            )
            raise InputError(
                f"{store.url}: holds another run ({few(values)}). To carry that one on, use its settings. "
                f"{self._ways_on(store)}"
            )
        is_elsewhere = owner.place not in ("", place_key(self.root))
        if store.url != self.settings.backup and is_elsewhere and owner.run != self._run_in_backup():
            raise InputError(f"{store.url}: holds a run in another output_dir than {self.root}. {_NEW_DESTINATION}")

    def _run_in_backup(self) -> str | None:
        """The id of the run in the backup, if this disk is empty or holds that run's newest checkpoint."""
        if not self.settings.backup:
            return None
        with self._reaching(self.settings.backup) as store:
            owner, history = read_json_file(store, OWNER, Owner), History(store, read_index(store), self.root)
            head = history.index.head_save
            continues = (self.fingerprint and not history.on_disk) or (head and history.holds(head))
            return owner.run if owner and continues else None

    def _contents(self, store: Store) -> list[str]:
        """Returns the names at the top of a destination that show that it is in use.

        Hidden files, README.md and lost+found do not count. Nor does the folder of this run's other destination, as
        when `publish.backup` lies inside `publish.to`.
        """
        others = (url.removeprefix(f"{store.url}/") for url in self.settings.destinations)
        allowed = {*_NOBODYS, *(url.partition("/")[0] for url in others)}
        return sorted(entry for entry in store.entries() if entry not in allowed and entry[0] != ".")

    def _ways_on(self, store: Store) -> str:
        fetch = f"`regraft restore {store.url} FOLDER` fetches that run. " if store.url == self.settings.backup else ""
        return fetch + _NEW_DESTINATION

    def _original(self, owner: Owner, url: str) -> Path | None:
        """Returns another folder on this machine that holds this very run, and backs up to `url`."""
        places = [owner.root] if owner.root else _earlier_places(self.root)
        for folder in map(Path, dict.fromkeys(filter(None, places))):
            with suppress(OSError):
                known = destinations_of(folder)
                is_this_run = owner.run == known.run_id and known.backup == literal_key(url)
                if is_this_run and folder.resolve() != self.root.resolve() and find_checkpoints(folder):
                    return folder
        return None


def _earlier_places(root: Path) -> list[str]:
    grafted = (entry.manifest.inputs["checkpoint"].location for entry in scan(root, None) if entry.manifest)
    return [*map(os.path.dirname, grafted), str(read_run_settings(root).get("output_dir") or "")]


def _changed(ours: RunFingerprint, owner: Owner) -> list[str]:
    """Returns the keys of the training fingerprint in which this run differs from the run that owns a destination."""
    keys = {*ours, *owner.traits} - {*(_NOT_IN_VERSION_1 if owner.format_version == 1 else ())}
    return sorted(key for key in keys if key not in ours or not fits(ours[key], owner.traits.get(key)))

"""Whose a destination is. Two runs in one would replace each other's files, or resume from them."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from regraft.checkpoints.discovery import find_checkpoints
from regraft.errors import InputError, UsageError
from regraft.keys import fits
from regraft.publish.records import Record, read_record
from regraft.publish.settings import PublishSettings
from regraft.publish.store import Store
from regraft.publish.transfer import put_small, reaching
from regraft.root.journal import RUN, Journal, lock_in
from regraft.root.run_file import read_run_settings
from regraft.root.survey import survey
from regraft.root.uploads import Uploads
from regraft.wording import few

OWNER = "regraft-owner.json"
_NOBODYS = ("README.md", "lost+found")

Traits = dict[str, str]  # What tells one run's training from another's, on any machine.


class Owner(Record):
    run: str
    traits: Traits
    root: str = ""  # In a backup: where the run was when it last wrote here.


@dataclass(frozen=True)
class Sender:
    """A run, as its destinations know it: by the id in its journal or, on an empty disk, by its traits."""

    root: Path
    settings: PublishSettings
    traits: Traits | None = None  # None unless this command trains.

    def check(self, url: str, restart: bool = False) -> None:
        """Proves that the destination can be written, and is this run's or nobody's."""
        if url.startswith("/") and Path(url).resolve().is_relative_to(self.root.resolve()):
            raise UsageError(f"{url}: lies in the run's own folder. Name a destination outside it.")
        with reaching(url, self.settings.private) as store:
            self._owner(store, restart)
            store.prove_writable()

    def adopt(self) -> None:
        """On an empty disk, become the run that the destinations hold."""
        for url in self.settings.destinations:
            with reaching(url, self.settings.private) as store:
                if owner := self._owner(store):
                    Journal(self.root).mark(RUN, "identity", owner.run)

    @contextmanager
    def claiming(self, url: str) -> Iterator[Store]:
        with reaching(url, self.settings.private) as store:
            with lock_in(self.root, "identity", self.root, wait=True):
                owner, journal = self._owner(store), Journal(self.root)
                run = min(journal.keys(RUN, "identity"), default=owner.run if owner else uuid.uuid4().hex)
                journal.mark(RUN, "identity", run)
                home = str(self.root) if url == self.settings.backup else owner.root if owner else ""
                ours = Owner(run=run, traits=self.traits or (owner.traits if owner else {}), root=home)
                if ours != owner:
                    put_small(store, {OWNER: ours.to_bytes()})
            yield store

    def _owner(self, store: Store, restart: bool = False) -> Owner | None:
        """None if it is free. Raises if it is not this run's."""
        owner = read_record(store, OWNER, Owner)
        if owner is None:
            others = (url.removeprefix(f"{store.url}/") for url in self.settings.destinations)
            allowed = {*_NOBODYS, *(url.partition("/")[0] for url in others)}
            if strangers := sorted(each for each in store.entries() if each not in allowed and each[0] != "."):
                raise InputError(
                    f"{store.url}: holds files that are not known as this run's ({few(strangers)}). "
                    "Name an empty destination, such as a folder inside it."
                )
            return None
        ids = Journal(self.root).keys(RUN, "identity")
        if restart:
            cause = "the run that --restart would set aside"
        elif owner.run in ids:
            if store.url == self.settings.backup and (original := self._original(owner, store.url)):
                raise InputError(
                    f"{store.url}: is the backup of {original}, of which {self.root} is a copy. Each would replace the "
                    f"other's. Name a new publish.backup for the copy; or, if the run has moved, rename {original}."
                )
            return owner
        elif ids or not self.traits or find_checkpoints(self.root):
            cause = f"another run than the one in {self.root}"
        elif changed := _changed(self.traits, owner.traits):
            values = (f"{key} {owner.traits.get(key, 'unset')}, not {self.traits.get(key, 'unset')}" for key in changed)
            cause = f"another run ({few(values)}). To carry that one on, use its settings"
        else:
            return owner
        raise InputError(f"{store.url}: holds {cause}. For a new run, name a new destination.")

    def _original(self, owner: Owner, url: str) -> Path | None:
        """Another folder that is this very run, and backs up to `url`. Version 1 does not say where its run was."""
        places = [owner.root] if owner.root else _earlier_places(self.root)
        for folder in map(Path, dict.fromkeys(filter(None, places))):
            with suppress(OSError):
                journal = Journal(folder)
                is_this_run = owner.run in journal.keys(RUN, "identity") and Uploads(folder, journal).backs_up_to(url)
                if is_this_run and not folder.samefile(self.root) and find_checkpoints(folder):
                    return folder
        return None


def _earlier_places(root: Path) -> list[str]:
    grafted = (entry.manifest.inputs["checkpoint"].location for entry in survey(root, None) if entry.manifest)
    return [*map(os.path.dirname, grafted), str(read_run_settings(root).get("output_dir") or "")]


def _changed(ours: Traits, stored: Traits) -> list[str]:
    return sorted(key for key in {*ours, *stored} if key not in ours or not fits(ours[key], stored.get(key)))

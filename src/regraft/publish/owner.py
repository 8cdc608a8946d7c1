"""Whose a destination is. Two runs in one would replace each other's files, or resume from them."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from regraft.errors import InputError, UsageError
from regraft.formatting import few
from regraft.keys import fits
from regraft.layouts.discovery import find_checkpoints
from regraft.publish.records import Record, read_record
from regraft.publish.settings import PublishSettings
from regraft.publish.store import Store
from regraft.publish.transfer import put_small, reaching
from regraft.rundir.markers import RUN, Markers, lock_in
from regraft.rundir.run_file import read_run_settings
from regraft.rundir.scan import scan
from regraft.rundir.uploads import Uploads

OWNER = "regraft-owner.json"
_NOBODYS = ("README.md", "lost+found")

RunFingerprint = dict[str, str]  # What tells one run's training from another's, on any machine.


class Owner(Record):
    run: str
    traits: RunFingerprint
    root: str = ""  # In a backup: where the run was when it last wrote here.


@dataclass(frozen=True)
class Sender:
    """A run, as its destinations know it: by the id in its markers or, on an empty disk, by its fingerprint."""

    root: Path
    settings: PublishSettings
    fingerprint: RunFingerprint | None = None  # None unless this command trains.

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
                    Markers(self.root).mark(RUN, "identity", owner.run)

    @contextmanager
    def claiming(self, url: str) -> Iterator[Store]:
        with reaching(url, self.settings.private) as store:
            with lock_in(self.root, "identity", self.root, wait=True):
                owner, markers = self._owner(store), Markers(self.root)
                run = min(markers.keys(RUN, "identity"), default=owner.run if owner else uuid.uuid4().hex)
                markers.mark(RUN, "identity", run)
                home = str(self.root) if url == self.settings.backup else owner.root if owner else ""
                ours = Owner(run=run, traits=self.fingerprint or (owner.traits if owner else {}), root=home)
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
        ids = Markers(self.root).keys(RUN, "identity")
        if restart:
            cause = "the run that --restart would set aside"
        elif owner.run in ids:
            if store.url == self.settings.backup and (original := self._original(owner, store.url)):
                raise InputError(
                    f"{store.url}: is the backup of {original}, of which {self.root} is a copy. Each would replace the "
                    f"other's. Name a new publish.backup for the copy; or, if the run has moved, rename {original}."
                )
            return owner
        elif ids or not self.fingerprint or find_checkpoints(self.root):
            cause = f"another run than the one in {self.root}"
        elif changed := _changed(self.fingerprint, owner.traits):
            values = (
                f"{key} {owner.traits.get(key, 'unset')}, not {self.fingerprint.get(key, 'unset')}" for key in changed
            )
            cause = f"another run ({few(values)}). To carry that one on, use its settings"
        else:
            return owner
        raise InputError(f"{store.url}: holds {cause}. For a new run, name a new destination.")

    def _original(self, owner: Owner, url: str) -> Path | None:
        """Another folder that is this very run, and backs up to `url`. Version 1 does not say where its run was."""
        places = [owner.root] if owner.root else _earlier_places(self.root)
        for folder in map(Path, dict.fromkeys(filter(None, places))):
            with suppress(OSError):
                markers = Markers(folder)
                is_this_run = owner.run in markers.keys(RUN, "identity") and Uploads(folder, markers).backs_up_to(url)
                if is_this_run and not folder.samefile(self.root) and find_checkpoints(folder):
                    return folder
        return None


def _earlier_places(root: Path) -> list[str]:
    grafted = (entry.manifest.inputs["checkpoint"].location for entry in scan(root, None) if entry.manifest)
    return [*map(os.path.dirname, grafted), str(read_run_settings(root).get("output_dir") or "")]


def _changed(ours: RunFingerprint, stored: RunFingerprint) -> list[str]:
    return sorted(key for key in {*ours, *stored} if key not in ours or not fits(ours[key], stored.get(key)))

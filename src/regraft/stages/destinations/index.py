"""The backup's index, regraft-backup.json: which copies belong to the run, and which are only set aside.

A restore fetches what the index names, and a copy is removed only after the index has dropped it.
"""

import re
from collections.abc import Iterator

from pydantic import BaseModel

from regraft.checkpoints.layouts.model_files import fingerprint_of_listing
from regraft.core.errors import InputError
from regraft.core.storage import parse_json
from regraft.stages.destinations.copies import COPY, Copy, RelativeName, read_copy, remove_copy
from regraft.stages.destinations.json_files import JsonFile, read_json_file
from regraft.stages.destinations.receipts import OWN_WEIGHTS, Area
from regraft.stages.destinations.store import Store
from regraft.stages.destinations.transfer import put_small

INDEX = "regraft-backup.json"
REST = "rest"  # The area for all else that a release would wipe.
_OF_CHECKPOINTS: tuple[Area, ...] = ("resume", "weights", "grafts", "undo", "others", "outputs")


class Save(BaseModel):
    """The entry for one checkpoint, or for the tuned model, in the backup's index.

    Two entries can have the same name, if a trainer that was started again saved the same step.
    """

    name: RelativeName
    step: int = 0
    fingerprints: list[str] = []  # It has several if it has been copied without its times.
    copies: dict[Area, RelativeName] = {}
    is_aside: bool = False  # It is not in the history of the run that writes here now.

    @property
    def weights_area(self) -> Area | None:
        """The area of the backup that holds this checkpoint's own weights, `resume` or `weights`.

        None if neither does.
        """
        return next((area for area in OWN_WEIGHTS if area in self.copies), None)


class Index(JsonFile):
    head: str = ""  # The folder of the copy to resume from.
    saves: list[Save] = []
    texts: dict[Area, RelativeName] = {}
    to_remove: list[RelativeName] = []

    @property
    def history(self) -> list[Save]:
        return [save for save in self.saves if not save.is_aside]

    @property
    def head_save(self) -> Save | None:
        return next((save for save in self.history if save.copies.get("resume") == self.head), None)

    def named(self, name: str) -> Save | None:
        return next((save for save in self.history if save.name == name), None)

    def store_in(self, store: Store) -> None:
        """Writes this index to the backup, and only then removes the copies that it no longer names."""
        in_use = {*self.texts.values(), *(folder for save in self.saves for folder in save.copies.values())}
        self.saves = [save for save in self.saves if save.copies]
        self.to_remove = [folder for folder in dict.fromkeys(self.to_remove) if folder not in in_use]
        put_small(store, {INDEX: self.to_bytes()})
        if self.to_remove:
            for folder in self.to_remove:
                remove_copy(store, folder)
            self.to_remove = []
            put_small(store, {INDEX: self.to_bytes()})


def read_index(store: Store) -> Index:
    """Reads the backup's index. If there is none, as in a backup of release 0.1, it is worked out from the copies."""
    if index := read_json_file(store, INDEX, Index):
        return index
    index = Index()
    for area in _OF_CHECKPOINTS:
        for folder, copy in copies_in_area(store, area):
            name, key = (folder.split("/")[1] if area == "undo" else copy.name), _save_of(store, area, folder, copy)
            save = next((listed for listed in index.saves if (listed.name, listed.fingerprints) == (name, [key])), None)
            if save is None:
                index.saves.append(save := Save(name=name, step=copy.step or _step_in(name), fingerprints=[key]))
            save.copies[area] = folder
    for name in {save.name for save in index.saves}:
        *earlier, _ = sorted(
            (listed for listed in index.saves if listed.name == name), key=lambda listed: "resume" in listed.copies
        )
        for save in earlier:
            save.is_aside = True
    resumable = [save for save in index.history if "resume" in save.copies]
    index.head = max(resumable, key=lambda save: save.step).copies["resume"] if resumable else ""
    for folder, copy in copies_in_area(store, REST):  # Release 0.1 copied the texts only when it released the machine.
        if copy.name == "synthetic":
            index.texts["synthetic"] = folder
    for area in ("synthetic", "replies"):
        for folder, _ in copies_in_area(store, area):
            index.texts[area] = folder
    return index


def copies_in_area(store: Store, area: str) -> list[tuple[str, Copy]]:
    """Returns the folder and the file list of each complete copy in one area of the backup, oldest first."""
    copies = list(_whole_copies(store, area))
    return sorted(copies, key=lambda found: max(found[1].times.values(), default=0))


def _whole_copies(store: Store, area: str) -> Iterator[tuple[str, Copy]]:
    depth = 2 if area == "undo" else 1
    for name in store.listing(area):
        *path, last = name.split("/")
        if last == COPY and len(path) == depth:
            folder = "/".join([area, *path])
            yield folder, read_copy(store, folder)


def _save_of(store: Store, area: Area, folder: str, copy: Copy) -> str:
    """Returns the fingerprint of the checkpoint that a copy in the backup belongs to.

    Release 0.1 did not store it in regraft-copy.json, so it is then worked out from the copied files.
    """
    if copy.save:
        return copy.save
    if area in OWN_WEIGHTS:
        return fingerprint_of_listing({name: (file.size, copy.times.get(name, 0)) for name, file in copy.files.items()})
    name = f"{folder}/files/undo.json"
    try:
        return str(parse_json(store.read(name, 0, copy.files["undo.json"].size), f"{store.url}/{name}")["checkpoint"])
    except (KeyError, InputError):
        return folder


def _step_in(name: str) -> int:
    return int(numbers[-1]) if (numbers := re.findall(r"[0-9]+", name)) else 0

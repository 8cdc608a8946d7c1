"""What a release would wipe, and the copies that must exist first."""

from collections.abc import Collection, Iterator
from pathlib import Path

from regraft.checkpoints.layouts.places import export_of
from regraft.checkpoints.layouts.registry import fingerprint
from regraft.core.errors import UnfinishedError, explaining_os_errors
from regraft.core.formatting import few, size_text
from regraft.graft.manifest import MANIFEST
from regraft.graft.public import files_published_differently
from regraft.graft.undo.inputs import copies_in, without_a_copy
from regraft.run.markers import Markers
from regraft.run.scan import scan
from regraft.run.tuned import scan_models
from regraft.run.uploads import Uploads, files_key
from regraft.stages.backup.parts import MARKS, BackupPlan
from regraft.stages.destinations.copies import COPY, Copy, send_copy
from regraft.stages.destinations.index import REST
from regraft.stages.destinations.owner import Sender
from regraft.stages.destinations.records import read_record
from regraft.stages.destinations.settings import PublishSettings
from regraft.stages.destinations.survival import survives
from regraft.stages.destinations.transfer import is_intact, reaching
from regraft.stages.publish.sending import has_intact_copy

_NOT_WORTH_A_COPY = ("locks", "marks-v1", "merge.json", "source.json", "nodes", "tokens")  # In .regraft.


class HeldBackError(UnfinishedError):
    """Releasing the machine could lose something."""


def secure(sender: Sender, top: Path, left_out: Collection[Path]) -> None:
    """Returns once every file under `top` that would be wiped has a verified copy. Makes those that are missing."""
    settings = sender.settings
    with explaining_os_errors(top):
        _require_copies_of_inputs(sender)
        at_stake = _at_stake(top, settings, left_out)
        before = files_key(top, map(str, at_stake))
        if rest := sorted(at_stake - _copied(sender, at_stake)):
            if not settings.backup or not survives(settings.backup, settings):
                fix = f"{settings.backup} would be wiped too" if settings.backup else "publish.backup is not set"
                names = dict.fromkeys(path.relative_to(top).parts[0] for path in rest)
                size = size_text(sum(path.stat().st_size for path in rest))
                raise HeldBackError(
                    f"{size} in {top} has no verified copy elsewhere ({few(names)}), and {fix}. "
                    "If a folder outlives the release, name it in publish.lasting_folders"
                )
            with sender.claiming(settings.backup) as store:
                for folder, names_there in _by_folder(top, rest).items():
                    there = f"{REST}/{folder.name}.{files_key(folder, names_there)}"
                    send_copy(store, there, folder, names_there, {}, name=folder.name)
        if files_key(top, map(str, _at_stake(top, settings, left_out))) != before:
            raise HeldBackError(f"{top} changed while it was copied, so something is still writing there")


def _require_copies_of_inputs(sender: Sender) -> None:
    """An undo record of release 0.1 needs the user's own folders, until a merge has copied them into ROOT."""
    copies = copies_in(sender.root)
    for status in scan(sender.root, None):
        record = status.facts.graft.record
        for each in without_a_copy(record.inputs, copies).values() if record and status.undo else ():
            is_as_it_was = fingerprint(Path(each.location)) == each.fingerprint
            if is_as_it_was and not survives(each.location, sender.settings):
                raise HeldBackError(f"the undo of {status.name} needs {each.location}, which has no copy. Merge again")


def _at_stake(top: Path, settings: PublishSettings, left_out: Collection[Path]) -> set[Path]:
    real_top, seen = top.resolve(), set()

    def walk(path: Path) -> Iterator[Path]:
        real = path.resolve()
        is_second_name = path != top and path.is_symlink() and real.is_relative_to(real_top)
        if is_second_name or real in left_out or (path.parent.name == ".regraft" and path.name in _NOT_WORTH_A_COPY):
            return
        if path.is_dir() and real not in seen:
            seen.add(real)
            for child in path.iterdir():
                yield from walk(child)
        elif path.is_file() and not survives(real, settings):
            yield path

    return set(walk(top))


def _copied(sender: Sender, at_stake: set[Path]) -> set[Path]:
    """The files of each published graft, and of each part of the backup, whose copy is still whole."""
    root, uploads = sender.root, Uploads(sender.root)
    copied, plan = set[Path](), BackupPlan(root, scan_models(root, None), sender.settings)
    for entry in plan.models.values():
        receipt = uploads.published(entry)
        if receipt and entry.manifest and survives(receipt.url, sender.settings) and entry.graft / MANIFEST in at_stake:
            if not has_intact_copy(entry, receipt):
                Markers(root).forget(entry.name, "published")
                raise HeldBackError(f"the copy of {entry.name}'s graft at {receipt.url} has changed. Run it again")
            only_here = {*entry.facts.graft.edited, *files_published_differently(entry.graft, entry.manifest)}
            copied |= {entry.graft / name for name in entry.manifest.files.keys() - only_here}
            copied |= {export_of(entry.graft) / name for name in entry.export.files} if entry.export else set()
    # A checkpoint of which only the weights have a copy is copied whole, so that it can be resumed from one folder.
    for part in (each for each in plan.every_part() if each.area != "weights"):
        receipt, paths = plan.receipt(part), {part.source / name for name in part.files}
        if receipt and survives(receipt.url, sender.settings) and not at_stake.isdisjoint(paths):
            with reaching(receipt.url) as store:
                copy = read_record(store, f"{receipt.folder}/{COPY}", Copy)
                if not copy or not is_intact(store, f"{receipt.folder}/files", copy.files, receipt.seal):
                    Markers(root).forget(part.name, MARKS[part.area])
                    raise HeldBackError(f"the backup of {part.name} at {receipt.url} has changed. Run it again")
            copied |= paths
    return copied


def _by_folder(top: Path, paths: list[Path]) -> dict[Path, list[str]]:
    """Each subfolder is a copy of its own, so that one that has not changed is not sent twice."""
    groups: dict[Path, list[str]] = {}
    for path in paths:
        first, *others = path.relative_to(top).parts
        groups.setdefault(top / first if others else top, []).append("/".join(others) or first)
    return groups

"""Finds the files that releasing the machine would wipe, and copies those that have no copy yet."""

from collections.abc import Collection, Iterator
from pathlib import Path

from regraft.checkpoints.layouts.registry import fingerprint
from regraft.core.errors import explaining_os_errors
from regraft.core.formatting import few, size_text
from regraft.graft.undo.inputs import copies_in, without_a_copy
from regraft.run.keeping import HeldBackError, Run, Stages
from regraft.run.resuming import files_key
from regraft.run.scan import scan
from regraft.run.tuned import scan_models
from regraft.stages.destinations.copies import send_copy
from regraft.stages.destinations.index import REST
from regraft.stages.destinations.owner import Sender
from regraft.stages.destinations.settings import PublishSettings
from regraft.stages.destinations.survival import survives

_NOT_WORTH_A_COPY = ("locks", "marks-v1", "records", "merge.json", "source.json", "nodes", "tokens")  # In .regraft.


def secure(sender: Sender, stages: Stages, top: Path, left_out: Collection[Path]) -> None:
    """Makes sure that every file under `top` that releasing the machine would wipe has a verified copy elsewhere.

    It sends the missing ones to the backup, and raises HeldBackError if it cannot.
    """
    settings = sender.settings
    with explaining_os_errors(top):
        _require_copies_of_inputs(sender)
        at_stake = _at_stake(top, settings, left_out)
        before = files_key(top, map(str, at_stake))
        if rest := sorted(at_stake - _copied(sender.root, stages, at_stake)):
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
            raise HeldBackError(f"{top} changed while it was copied. Stop the program that writes there, and run again")


def _require_copies_of_inputs(sender: Sender) -> None:
    """Raises if an undo record of release 0.1 still needs a folder of the user's that would be wiped."""
    copies = copies_in(sender.root)
    for model in scan(sender.root, None):
        record = model.graft_facts.undo_record
        for needed in without_a_copy(record.inputs, copies).values() if record and model.undo else ():
            is_as_it_was = fingerprint(Path(needed.location)) == needed.fingerprint
            if is_as_it_was and not survives(needed.location, sender.settings):
                raise HeldBackError(
                    f"the undo of {model.name} needs {needed.location}, which has no copy. "
                    "Run `regraft merge` again, which copies it into the run's folder"
                )


def _at_stake(top: Path, settings: PublishSettings, left_out: Collection[Path]) -> set[Path]:
    """Returns the files under `top` that stopping or deleting the machine would wipe."""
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


def _copied(root: Path, stages: Stages, at_stake: set[Path]) -> set[Path]:
    """Returns the files of which some stage has a verified copy that outlives the machine."""
    run = Run(root, scan_models(root, None))
    return {path for stage in stages for path in stage.copied_files(run, stages, at_stake)}


def _by_folder(top: Path, paths: list[Path]) -> dict[Path, list[str]]:
    """Groups files by the subfolder of `top` that they are in.

    Each group is backed up separately, so that an unchanged subfolder is not sent twice.
    """
    groups: dict[Path, list[str]] = {}
    for path in paths:
        first, *others = path.relative_to(top).parts
        groups.setdefault(top / first if others else top, []).append("/".join(others) or first)
    return groups

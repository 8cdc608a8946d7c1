"""The one place that deletes a checkpoint's files or a graft. Each deletion is earned just before, under the lock."""

import logging
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from regraft.checkpoints.checkpoint import Checkpoint
from regraft.errors import BusyError, DamagedOutputError, PassingError, RegraftError, explaining_os_errors
from regraft.graft.manifest import MANIFEST
from regraft.graft.recompute import check_against_source, donors_of
from regraft.graft.sources import Donors
from regraft.graft.verify import verify_output
from regraft.retention.policy import Decision
from regraft.retention.records import deletable_files, plan_for
from regraft.retention.settings import RetentionSettings
from regraft.root.journal import Journal, lock_in
from regraft.root.survey import Entry, State, examine, manifest_key, survey
from regraft.root.wanted import Wanted
from regraft.storage import owning, sync
from regraft.wording import few, size_text

log = logging.getLogger(__name__)


@dataclass
class Cleaned:
    freed: dict[str, int] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    busy: list[str] = field(default_factory=list)


def clean(
    root: Path,
    wanted: Wanted | None,
    settings: RetentionSettings,
    donors: Donors | None = None,
    skip: Collection[str] = (),
) -> Cleaned:
    """Apply the policy. A checkpoint that fails its checks keeps its files, and stops no other."""
    plan, result = plan_for(root, survey(root, wanted), wanted, settings, skip), Cleaned()
    for planned, decision in plan.deletions:
        path = planned.checkpoint.path
        try:
            with explaining_os_errors(path), lock_in(root, planned.name, path), owning(planned.graft):
                journal = Journal(root)
                entry = examine(planned.checkpoint.afresh(), journal, wanted)
                if _outline(entry) != _outline(planned):
                    raise BusyError(f"{path}: changed since the plan was made")
                _earn(entry, decision, plan.successors, journal, donors)
                result.freed[entry.name] = _delete(entry, decision, journal)
            with suppress(OSError):
                path.rmdir()
        except BusyError:
            result.busy.append(planned.name)
        except RegraftError as error:
            log.error("%s keeps its files: %s", planned.name, error)
            result.failures[planned.name] = str(error)
    return result


def _outline(entry: Entry) -> tuple[object, ...]:
    return entry.state, entry.fingerprint, entry.manifest, entry.has_remnants, entry.card, entry.awaits_scores


def _earn(
    entry: Entry, decision: Decision, successors: list[Checkpoint], journal: Journal, donors: Donors | None
) -> None:
    before = _stamps(entry.checkpoint)
    if decision.deletes_source and entry.manifest and entry.state in (State.GRAFTED, State.FINAL):
        try:
            manifest = verify_output(entry.graft)
            if entry.state is State.GRAFTED:
                check_against_source(entry.graft, manifest, entry.checkpoint.path, donors or donors_of(manifest))
        except DamagedOutputError:
            journal.mark(entry.name, "damaged", manifest_key(entry.graft))
            raise
    for planned in successors:
        successor = planned.afresh()
        if problem := successor.why_incomplete or (not planned.why_not_resumable and successor.why_not_resumable):
            raise PassingError(f"{successor.path}: was to succeed it, but {problem}.")
        for path in (
            *(successor.path / name for name in successor.own_files),
            *_folders(successor.path, successor.own_files),
        ):
            sync(path)
        sync(successor.path.parent)
    if _stamps(entry.checkpoint.afresh()) != before:
        raise PassingError(f"{entry.checkpoint.path}: changed while its graft was checked. Is something writing it?")


def _stamps(checkpoint: Checkpoint) -> dict[str, tuple[int, int]]:
    return {name: (found.st_size, found.st_mtime_ns) for name, found in checkpoint.own_files.items()}


def _delete(entry: Entry, decision: Decision, journal: Journal) -> int:
    """Each mark comes before its deletion, so that a run that is killed here is finished by the next."""
    folder, freed = entry.checkpoint.path, 0
    if decision.deletes_source:
        journal.mark(entry.name, "cleaned", entry.fingerprint)
        # The end markers go first: from then on, nothing takes the folder for a checkpoint.
        names = sorted(deletable_files(entry), key=lambda name: name not in entry.checkpoint.end_markers)
        freed += _unlink(folder, names)
        if others := sorted(entry.checkpoint.contents.keys() - set(names)):
            log.info("%s: left in place, as they are not the trainer's: %s", entry.name, few(others, 10))
    if decision.deletes_graft and entry.manifest:
        journal.mark(entry.name, "pruned", entry.manifest.inputs["checkpoint"].fingerprint)
        freed += _unlink(folder, [f"{entry.graft.name}/{name}" for name in (*entry.manifest.files, MANIFEST)])
    parts = [
        part
        for part, goes in (("its own files", decision.deletes_source), ("its graft", decision.deletes_graft))
        if goes
    ]
    log.info("%s: deleted %s, %s", entry.name, " and ".join(parts), size_text(freed))
    return freed


def _unlink(folder: Path, names: list[str]) -> int:
    freed, real_folder = 0, folder.resolve()
    for name in names:
        path = real_folder / name
        if path.resolve() == path and path.is_file():  # No symlink, at the end or on the way.
            freed += path.stat().st_size * (path.stat().st_nlink == 1)
            path.unlink()
    for subfolder in _folders(real_folder, names)[:-1]:
        with suppress(OSError):
            os.rmdir(subfolder)
    sync(real_folder)
    return freed


def _folders(top: Path, names: Iterable[str]) -> list[Path]:
    """The folders that hold `names`, deepest first and `top` last."""
    return sorted({top, *(top / parent for name in names for parent in Path(name).parents)}, reverse=True)

"""Reads all that bears on a deletion beyond a checkpoint's own state, and judges nothing."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.discovery import natural_order, newest_complete
from regraft.checkpoints.layouts.model_files import SETTINGS_FILES, is_graft_or_its_sibling, weight_files
from regraft.checkpoints.layouts.places import trainers_folder
from regraft.checkpoints.layouts.trainer import STATE
from regraft.graft.undo.inputs import InputCopy, copies_in
from regraft.run.classify import State
from regraft.run.exporting import unexported
from regraft.run.markers import Markers
from regraft.run.resuming import last_good, resume_in, successor_in
from regraft.run.scan import CheckpointStatus
from regraft.run.spec import GraftSpec
from regraft.run.tuned import TunedStatus, scan_tuned
from regraft.run.uploads import Uploads

_LINK_DEPTH = 3  # In ROOT's other folders, which may hold a whole data set.


@dataclass(frozen=True)
class Own:
    """One checkpoint's files, and its place in the run."""

    step: int | None
    ordinal: int = 0  # 1 for the run's first checkpoint, whether or not that is still there.
    written_ns: int = 0
    files: dict[str, int] = field(default_factory=dict)  # Those that could go, each with its share of the bytes.
    keeps_weights: bool = False  # They are not among those, so it stays complete.
    small_bytes: int = 0  # Of the files that an undo record keeps whole.
    is_adapter: bool = False
    is_behind_link: bool = False
    logged_score: float | None = None


@dataclass(frozen=True)
class Surroundings:
    own: dict[str, Own]  # Oldest first.
    resume: str | None = None
    successor: str | None = None  # The resume checkpoint, or else the newest with sound weights.
    newest: str | None = None  # The newest that is complete.
    last_good: str | None = None
    input_copies: list[InputCopy] = field(default_factory=list)
    trainers_best: frozenset[str] = frozenset()
    linked: dict[str, str] = field(default_factory=dict)  # A link that leads to each checkpoint's own files.
    linked_grafts: dict[str, str] = field(default_factory=dict)
    inputs: frozenset[str] = frozenset()  # Those that other checkpoints are grafted with.
    ahead_of_backup: frozenset[str] = frozenset()
    unpublished: frozenset[str] = frozenset()
    unexported: frozenset[str] = frozenset()
    tuned: TunedStatus | None = None
    fp32_share: float = 0.0  # Of the successor's values, which stand for the run's.
    value_count: int = 0


def read_surroundings(
    root: Path, statuses: list[CheckpointStatus], spec: GraftSpec | None, metric: str
) -> Surroundings:
    markers, checkpoints = Markers(root), [status.checkpoint for status in statuses]
    candidates = _with_source(statuses)
    newest = newest_complete(candidates)
    resume, successor = resume_in(markers, candidates), successor_in(markers, candidates)
    known = sorted({*markers.names("cleaned"), *(status.name for status in statuses)}, key=natural_order)
    ordinals = {name: ordinal for ordinal, name in enumerate(known, 1)}
    history = newest.scores(metric) if newest else {}
    own = {status.name: _own(status, ordinals[status.name], history, metric) for status in statuses}
    # A trainer that was started again in this folder has a best of its own.
    last_written = newest_complete(sorted(candidates, key=lambda each: own[each.name].written_ns))
    trainers = filter(None, (newest, last_written))
    uploads, (linked, linked_grafts) = Uploads(root, markers), _links(root, checkpoints)
    glance, tuned = successor.glance if successor else None, scan_tuned(root, statuses, spec)
    models = [*statuses, tuned] if tuned else statuses
    return Surroundings(
        own=own,
        resume=resume.name if resume else None,
        successor=successor.name if successor else None,
        newest=newest.name if newest else None,
        last_good=good.name if (good := last_good(markers, statuses)) else None,
        input_copies=copies_in(root),
        trainers_best=frozenset(filter(None, (_best_in_use(each, markers) for each in trainers))),
        linked=linked,
        linked_grafts=linked_grafts,
        inputs=_inputs_among(statuses, spec),
        ahead_of_backup=frozenset(each.name for each in uploads.ahead_of_backup(statuses, resume)),
        unpublished=frozenset(each.name for each in uploads.unpublished(models)),
        unexported=frozenset(each.name for each in unexported(markers, models)),
        tuned=tuned,
        fp32_share=glance.fp32_values / glance.values if glance else 0.0,
        value_count=glance.values if glance else 0,
    )


def _with_source(statuses: list[CheckpointStatus]) -> list[Checkpoint]:
    """What clean-up left can look like a checkpoint, in a layout that has no end marker."""
    return [
        status.checkpoint for status in statuses if status.facts.saved or status.state in (State.PENDING, State.GRAFTED)
    ]


def _inputs_among(statuses: list[CheckpointStatus], spec: GraftSpec | None) -> frozenset[str]:
    users = [each for each in (*(status.manifest for status in statuses), spec) if each]
    locations = {found.location for each in users for role, found in each.inputs.items() if role != "checkpoint"}
    folders = {Path(each).resolve() for each in locations if each.startswith("/")}
    folders |= {folder.parent for folder in folders}
    return frozenset(each.name for each in statuses if not folders.isdisjoint(_real(each.checkpoint)))


def _real(checkpoint: Checkpoint) -> set[Path]:
    return {Path(os.path.realpath(each)) for each in (checkpoint.path, checkpoint.graft)}


def deletable_files(status: CheckpointStatus) -> tuple[list[str], bool]:
    """In the order of deletion, and whether the weights stay. A symlink is the user's doing, and stays."""
    checkpoint = status.checkpoint
    if status.remnants:
        return list(status.remnants), False
    own = {name for name in status.facts.saved & checkpoint.own_files.keys() if _is_file(checkpoint, name)}
    weights = {*checkpoint.weight_files} if own else set()
    is_read = {*checkpoint.gathered_files} or weights
    if not is_read or not is_read <= own:
        return [name for name in checkpoint.optimizer_files if name in own and "/" not in name], True
    # The end markers go first: from then on, nothing takes the folder for a checkpoint.
    markers = [each for each in checkpoint.end_markers if each in own]
    return markers + sorted(own - {*markers}, key=lambda name: (name not in weights, name)), False


def _own(status: CheckpointStatus, ordinal: int, history: dict[int, float], metric: str) -> Own:
    checkpoint, (names, keeps_weights) = status.checkpoint, deletable_files(status)
    found = checkpoint.contents
    is_adapter = any(name.startswith("adapter_") for name in checkpoint.gathered_files)
    kept = (*SETTINGS_FILES, STATE, *(checkpoint.gathered_files if is_adapter else ()))
    return Own(
        step=checkpoint.step,
        ordinal=checkpoint.ordinal or ordinal,
        written_ns=checkpoint.written_ns if status.facts.saved else 0,
        files={name: found[name].st_size // max(found[name].st_nlink, 1) for name in names},
        keeps_weights=keeps_weights,
        small_bytes=sum(found[name].st_size for name in kept if name in found),
        is_adapter=is_adapter,
        is_behind_link=os.path.islink(checkpoint.path) or os.path.islink(status.graft),
        logged_score=history.get(checkpoint.step or -1, checkpoint.own_score(metric)),
    )


def _best_in_use(newest: Checkpoint, markers: Markers) -> str | None:
    """Trainer loads its best after the last save. That is over once we saw it exit, or it has saved its final model."""
    if not (best := newest.needed_by_trainer) or not newest.is_end_of_run:
        return best
    folder = newest.path.parent
    final = [(folder / name).stat().st_mtime_ns for name in weight_files(folder)[:1]]
    trainers = markers if folder == markers.root else Markers(folder, newest.name)
    return None if max([trainers.time_ns(newest.name, "finished"), *final]) >= newest.written_ns else best


def _links(root: Path, checkpoints: list[Checkpoint]) -> tuple[dict[str, str], dict[str, str]]:
    """By the name of the checkpoint that they lead to: those to its own files, and those to its graft."""
    source = trainers_folder(root)
    real_source, real_root = source.resolve(), root.resolve()
    folders = {real_source / entry: each.name for each in checkpoints for entry in (each.name, each.path.name)}
    grafts = {real_root / each.name: each.name for each in checkpoints} if source != root else {}
    links = [each.folder / name for each in checkpoints for name in _links_in(each)]
    for top in {root, source}:
        links += _links_under(top, {*folders.values(), ".regraft"}, _LINK_DEPTH)
    to_sources: dict[str, str] = {}
    to_grafts: dict[str, str] = {}
    for link in links:
        target, shown = Path(os.path.realpath(link)), os.path.relpath(link, root)
        for place in (target, *target.parents) if target.exists() else ():
            if place in grafts:
                to_grafts.setdefault(grafts[place], shown)
            elif place in folders:
                inside = target.relative_to(place).parts
                is_graft = bool(inside) and is_graft_or_its_sibling(inside[0])
                if not is_graft:
                    to_sources.setdefault(folders[place], shown)
                if is_graft or not inside:
                    to_grafts.setdefault(folders[place], shown)
    return to_sources, to_grafts


def _links_in(checkpoint: Checkpoint) -> list[str]:
    return [name for name, status in checkpoint.contents.items() if stat.S_ISLNK(status.st_mode)]


def _links_under(folder: Path, left_out: set[str], depth: int) -> Iterator[Path]:
    with suppress(OSError), os.scandir(folder) as statuses:
        for status in list(statuses):
            if status.is_symlink():
                yield Path(status.path)
            elif depth > 1 and status.name not in left_out and status.is_dir():
                yield from _links_under(Path(status.path), set(), depth - 1)


def _is_file(checkpoint: Checkpoint, name: str) -> bool:
    return stat.S_ISREG(checkpoint.contents[name].st_mode)

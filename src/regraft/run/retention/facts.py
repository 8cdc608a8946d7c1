"""Reads everything that bears on a deletion, beyond each checkpoint's own state. It draws no conclusions."""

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
from regraft.run.attempts import Finished
from regraft.run.marks import Marks
from regraft.run.model import CheckpointModel, TunedModel, with_own_files
from regraft.run.record import entry_of
from regraft.run.resuming import last_good, newest_sound_in, resume_in
from regraft.run.spec import GraftSpec
from regraft.run.tuned import scan_tuned

_LINK_DEPTH = 3  # How deep to look for links in ROOT's other folders, which may hold a whole data set.


@dataclass(frozen=True)
class OwnFiles:
    """One checkpoint's files, and its place in the run."""

    step: int | None
    ordinal: int = 0  # 1 for the run's first checkpoint, whether or not that is still there.
    written_ns: int = 0
    files: dict[str, int] = field(
        default_factory=dict
    )  # The files that could be deleted, each with its share of the bytes.
    keeps_weights: bool = False  # The weights are not among those files, so the checkpoint stays complete.
    small_bytes: int = 0  # The size of the files that an undo record keeps whole.
    is_adapter: bool = False
    is_behind_link: bool = False
    logged_score: float | None = None


@dataclass(frozen=True)
class CleanupFacts:
    """What clean-up knows about a run. Checkpoints are given by their names."""

    own: dict[str, OwnFiles]  # Oldest first.
    resume: str | None = None
    newest_sound: str | None = None  # The resume checkpoint, or else the newest one with no NaN.
    newest: str | None = None  # The newest that is complete.
    last_good: str | None = None
    input_copies: list[InputCopy] = field(default_factory=list)
    trainers_best: frozenset[str] = frozenset()
    linked: dict[str, str] = field(default_factory=dict)  # A link that leads to each checkpoint's own files.
    linked_grafts: dict[str, str] = field(default_factory=dict)
    inputs: frozenset[str] = frozenset()  # The checkpoints that other checkpoints are grafted with.
    tuned: TunedModel | None = None
    fp32_share: float = 0.0  # The share of fp32 values in the newest sound checkpoint.
    value_count: int = 0


def read_cleanup_facts(root: Path, models: list[CheckpointModel], spec: GraftSpec | None, metric: str) -> CleanupFacts:
    marks, checkpoints = Marks(root), [model.checkpoint for model in models]
    candidates = with_own_files(models)
    newest = newest_complete(candidates)
    resume, newest_sound = resume_in(marks, candidates), newest_sound_in(marks, candidates)
    known = sorted({*marks.names("cleaned"), *(model.name for model in models)}, key=natural_order)
    ordinals = {name: ordinal for ordinal, name in enumerate(known, 1)}
    history = newest.scores(metric) if newest else {}
    own = {model.name: _own(model, ordinals[model.name], history, metric) for model in models}
    # A trainer that was started again in this folder has a best of its own.
    last_written = newest_complete(sorted(candidates, key=lambda checkpoint: own[checkpoint.name].written_ns))
    trainers = filter(None, (newest, last_written))
    linked, linked_grafts = _links(root, checkpoints)
    glance, tuned = newest_sound.glance if newest_sound else None, scan_tuned(root, models, spec)
    return CleanupFacts(
        own=own,
        resume=resume.name if resume else None,
        newest_sound=newest_sound.name if newest_sound else None,
        newest=newest.name if newest else None,
        last_good=good.name if (good := last_good(marks, models)) else None,
        input_copies=copies_in(root),
        trainers_best=frozenset(filter(None, (_best_in_use(trainer) for trainer in trainers))),
        linked=linked,
        linked_grafts=linked_grafts,
        inputs=_inputs_among(models, spec),
        tuned=tuned,
        fp32_share=glance.fp32_values / glance.values if glance else 0.0,
        value_count=glance.values if glance else 0,
    )


def _inputs_among(models: list[CheckpointModel], spec: GraftSpec | None) -> frozenset[str]:
    users = [user for user in (*(model.manifest for model in models), spec) if user]
    locations = {found.location for user in users for role, found in user.inputs.items() if role != "checkpoint"}
    folders = {Path(location).resolve() for location in locations if location.startswith("/")}
    folders |= {folder.parent for folder in folders}
    return frozenset(model.name for model in models if not folders.isdisjoint(_real(model.checkpoint)))


def _real(checkpoint: Checkpoint) -> set[Path]:
    return {Path(os.path.realpath(path)) for path in (checkpoint.path, checkpoint.graft)}


def deletable_files(model: CheckpointModel) -> tuple[list[str], bool]:
    """Returns a checkpoint's files in the order of deletion, and whether its weights stay. Symlinks always stay."""
    checkpoint = model.checkpoint
    if model.remnants:
        return list(model.remnants), False
    own = {name for name in model.facts.saved & checkpoint.own_files.keys() if _is_file(checkpoint, name)}
    weights = {*checkpoint.weight_files} if own else set()
    is_read = {*checkpoint.gathered_files} or weights
    if not is_read or not is_read <= own:
        return [name for name in checkpoint.optimizer_files if name in own and "/" not in name], True
    # The end markers go first: from then on, nothing takes the folder for a checkpoint.
    ends = [name for name in checkpoint.end_markers if name in own]
    return ends + sorted(own - {*ends}, key=lambda name: (name not in weights, name)), False


def _own(model: CheckpointModel, ordinal: int, history: dict[int, float], metric: str) -> OwnFiles:
    checkpoint, (names, keeps_weights) = model.checkpoint, deletable_files(model)
    found = checkpoint.contents
    is_adapter = any(name.startswith("adapter_") for name in checkpoint.gathered_files)
    kept = (*SETTINGS_FILES, STATE, *(checkpoint.gathered_files if is_adapter else ()))
    return OwnFiles(
        step=checkpoint.step,
        ordinal=checkpoint.ordinal or ordinal,
        written_ns=checkpoint.written_ns if model.facts.saved else 0,
        files={name: found[name].st_size // max(found[name].st_nlink, 1) for name in names},
        keeps_weights=keeps_weights,
        small_bytes=sum(found[name].st_size for name in kept if name in found),
        is_adapter=is_adapter,
        is_behind_link=os.path.islink(checkpoint.path) or os.path.islink(model.graft),
        logged_score=history.get(checkpoint.step or -1, checkpoint.own_score(metric)),
    )


def _best_in_use(newest: Checkpoint) -> str | None:
    """Returns the name of the trainer's best checkpoint, while the trainer may still load it.

    Trainer loads its best after the last save. That is over once regraft saw it exit, or it has saved its final model.
    """
    if not (best := newest.needed_by_trainer) or not newest.is_end_of_run:
        return best
    folder = newest.path.parent
    final = [(folder / name).stat().st_mtime_ns for name in weight_files(folder)[:1]]
    finished = entry_of(folder, newest.name, Finished).time_ns
    return None if max([finished, *final]) >= newest.written_ns else best


def _links(root: Path, checkpoints: list[Checkpoint]) -> tuple[dict[str, str], dict[str, str]]:
    """Finds the symlinks in the run's folders that lead into a checkpoint or into its graft.

    Returns two mappings from a checkpoint's name to such a link: one for its own files, and one for its graft.
    """
    source = trainers_folder(root)
    real_source, real_root = source.resolve(), root.resolve()
    folders = {
        real_source / entry: checkpoint.name
        for checkpoint in checkpoints
        for entry in (checkpoint.name, checkpoint.path.name)
    }
    grafts = {real_root / checkpoint.name: checkpoint.name for checkpoint in checkpoints} if source != root else {}
    links = [checkpoint.folder / name for checkpoint in checkpoints for name in _links_in(checkpoint)]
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
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in list(entries):
            if entry.is_symlink():
                yield Path(entry.path)
            elif depth > 1 and entry.name not in left_out and entry.is_dir():
                yield from _links_under(Path(entry.path), set(), depth - 1)


def _is_file(checkpoint: Checkpoint, name: str) -> bool:
    return stat.S_ISREG(checkpoint.contents[name].st_mode)

"""What a child does for one checkpoint's graft, and for its read-back, each under the checkpoint's lock."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.weights.blocks import Progress
from regraft.checkpoints.weights.compute import NotFiniteError, choose_kernel
from regraft.core.errors import DamagedOutputError, InputError, TransientError, explaining_os_errors
from regraft.core.formatting import few
from regraft.core.storage import drop_from_cache, owning, sync, unused_sibling
from regraft.graft.destination import foreign_files
from regraft.graft.execute import execute
from regraft.graft.manifest import MANIFEST, Manifest, read_manifest
from regraft.graft.plan import Plan, plan_graft
from regraft.graft.settings import GraftSettings
from regraft.graft.sources import ResidualSource, Source
from regraft.graft.undo.cleaned import find_cleaned, graft_in, no_record
from regraft.graft.undo.record import discard, graft_hash, record_folder, superseded
from regraft.graft.verify import check_as_served, verify_unedited
from regraft.run.classify import State
from regraft.run.facts import manifest_key, read_back_key
from regraft.run.markers import Markers, lock_in
from regraft.run.resuming import prove_finite
from regraft.run.scan import CheckpointStatus, scan_one
from regraft.run.scores import expect_scores, graft_path
from regraft.run.spec import GraftSpec
from regraft.stages.evaluate.evaluator import Evaluator
from regraft.stages.tune.trials import search_scale

log = logging.getLogger(__name__)


def has_no_source(status: CheckpointStatus) -> bool:
    return status.state in (State.FINAL, State.DAMAGED) or status.facts.was_cleaned_in_place


@dataclass(frozen=True)
class Redo:
    """What is to be grafted again although it has a graft, or a fault."""

    done: bool = False
    final: bool = False

    def wants(self, status: CheckpointStatus) -> bool:
        if status.state in (State.FINAL, State.DAMAGED):
            return self.final and bool(status.outdated or (self.done and status.state is State.FINAL))
        return status.state is State.PENDING or (self.done and status.state in (State.GRAFTED, State.FAILED))


def make_graft(
    checkpoint: Checkpoint,
    residual_source: ResidualSource,
    settings: GraftSettings,
    redo: Redo,
    evaluator: Evaluator | None,
    progress: Progress | None,
) -> Manifest | None:
    """None if the checkpoint turns out not to need it."""
    folder, root = checkpoint.path, checkpoint.root
    with explaining_os_errors(folder), lock_in(root, checkpoint.name, folder):
        if folder.is_file():
            checkpoint.graft.parent.mkdir(exist_ok=True)
        with owning(checkpoint.graft):  # Puts back an older graft, if a writer was killed in mid-swap.
            markers, spec = Markers(root, checkpoint.name), GraftSpec(residual_source.records(), settings.options())
            status = scan_one(checkpoint.reload(), markers, spec)
        if not redo.wants(status):
            return None
        is_final = has_no_source(status)
        source = _cleaned(status, residual_source) if is_final else Source.locate(folder)
        remembering = partial(_remembering_permanent_errors, markers, status, spec, residual_source)
        with remembering():
            plan = plan_graft(source, residual_source, spec.options)
        if evaluator:
            expect_scores(root, checkpoint.name)
        if evaluator and settings.scale == "auto":
            # Its faults may lie in the evaluation's data, so none is remembered.
            scale, curve = search_scale(evaluator, source, spec.options, settings.search)
            plan = plan_graft(source, residual_source, replace(spec.options, scale=scale))
            plan.report.scale_curve = curve
        with remembering():
            make_way = partial(_record_and_make_way, plan, status) if is_final else partial(_make_way, status)
            manifest = execute(plan, status.graft, choose_kernel(settings.device), progress, make_way)
        markers.forget(checkpoint.name, "failed", "damaged", "read-back", "pruned", "pruning")
        if is_final:
            markers.mark(checkpoint.name, "read-back", read_back_key(status.graft, manifest))
        else:
            markers.forget(checkpoint.name, "cleaned", "deleting", "earned", "left")
        with owning(status.graft):
            for older in superseded(status.graft, manifest):
                discard(older)
        return manifest


def _cleaned(status: CheckpointStatus, residual_source: ResidualSource) -> Source:
    place = status.checkpoint.path
    graft = graft_in(place) if status.facts.was_cleaned_in_place else status.graft
    if (cleaned := find_cleaned(str(place), graft, None)) is None:
        raise no_record(place if graft == graft_in(place) else graft)
    return replace(cleaned, given=residual_source.pinned())


@contextmanager
def _remembering_permanent_errors(
    markers: Markers, status: CheckpointStatus, spec: GraftSpec, residual_source: ResidualSource
) -> Iterator[None]:
    checkpoint = status.checkpoint
    try:
        yield
    except InputError as error:
        if has_no_source(status):  # It is tried only when the user asks.
            raise
        if checkpoint.fingerprint() != status.fingerprint:
            raise TransientError(f"{checkpoint.path}: changed while it was read. Is something writing it?") from error
        if residual_source.records() != spec.inputs:
            raise TransientError(f"{checkpoint.path}: an input changed while it was read ({error})") from error
        with suppress(OSError):  # The fault itself is the news.
            markers.forget(checkpoint.name, "failed")
            markers.mark(checkpoint.name, "failed", spec.key(status.fingerprint), str(error))
            if isinstance(error, NotFiniteError):
                prove_finite(checkpoint, markers)
        raise


def _record_and_make_way(plan: Plan, status: CheckpointStatus, new: Path, manifest: Manifest) -> None:
    """The old graft and its record are all there is of the checkpoint, until the new pair has rebuilt its weights."""
    from regraft.graft.recompute import check_against_source
    from regraft.graft.undo.recording import Recording

    verify_unedited(new)
    check_against_source(new, manifest, plan)
    recording = Recording(status.checkpoint.root, plan, new, manifest, exact=True)
    folder = record_folder(status.graft, manifest)
    if folder.is_dir():  # The weights have not changed, or an interrupted run got this far.
        recording.prove(folder)
    else:
        recording.commit(folder)
    _make_way(status, new, manifest)


def _make_way(status: CheckpointStatus, new: Path, manifest: Manifest) -> None:
    """Rename aside whatever is in the graft's place, unless it is wholly ours and stands for no other checkpoint."""
    out, graft = status.graft, status.facts.graft
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    with suppress(DamagedOutputError):
        older = read_manifest(out) if (out / MANIFEST).is_file() else None
        is_same_source = graft.made_from == manifest.inputs["checkpoint"].fingerprint
        was_cleaned = graft.record or graft.record_flaw or graft.made_from in status.facts.cleaned
        # Other times and the same values: the run was copied.
        is_same_source |= bool(older and not was_cleaned and graft_hash(older) == graft_hash(manifest))
        if older and older == graft.manifest and is_same_source:
            if not (strangers := foreign_files(out, older)):
                return
            if has_no_source(status):  # With the graft aside, a kill would leave none in place.
                kept = unused_sibling(out, "edited")
                for name in strangers:
                    os.renames(out / name, kept / name)
                log.warning("%s: %s, which regraft did not write, is now in %s", out, few(strangers), kept.name)
                return
    aside = unused_sibling(out, "old")
    out.rename(aside)
    sync(out.parent)
    log.warning("%s: what was there is now in %s", out, aside.name)


def read_back(root: Path, name: str, progress: Progress | None = None) -> None:
    """A graft that fails is marked, and so is made again."""
    graft = graft_path(root, name)
    with explaining_os_errors(graft), lock_in(root, name, root / name, wait=True):
        markers = Markers(root, name)
        if markers.keys(name, "pruned") and not (graft / MANIFEST).exists():
            return  # Another process's retention got here first.
        try:
            manifest = verify_unedited(graft, progress)
            check_as_served(graft, manifest)
        except DamagedOutputError:
            markers.mark(name, "damaged", manifest_key(graft))
            raise
        markers.mark(name, "read-back", read_back_key(graft, manifest))


def drop_caches(checkpoint: Checkpoint, residual_source: ResidualSource) -> None:
    for folder in (
        checkpoint.path,
        checkpoint.graft,
        *(each.folder for each in residual_source.by_role().values()),
    ):
        with suppress(OSError):
            for path in (folder, *folder.glob("*")):
                if path.suffix in (".safetensors", ".bin", ".ckpt"):
                    drop_from_cache(path)

"""Grafts one checkpoint of a run, in a child process and under the checkpoint's lock."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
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
from regraft.graft.verify import verify_unedited
from regraft.run.context import Redo, ScaleSearch
from regraft.run.facts import GraftFailure, read_back_key
from regraft.run.locks import lock_in
from regraft.run.marks import Marks
from regraft.run.model import CheckpointModel
from regraft.run.record import store_entry
from regraft.run.resuming import prove_finite
from regraft.run.scan import scan_one
from regraft.run.scores import expect_scores
from regraft.run.spec import GraftSpec

log = logging.getLogger(__name__)


def make_graft(
    checkpoint: Checkpoint,
    residual_source: ResidualSource,
    settings: GraftSettings,
    redo: Redo,
    will_be_scored: bool,
    search_scale: ScaleSearch | None,
    progress: Progress | None,
) -> Manifest | None:
    """Grafts a checkpoint, and returns the graft's manifest.

    Returns None if the checkpoint turns out not to need it.
    """
    folder, root = checkpoint.path, checkpoint.root
    with explaining_os_errors(folder), lock_in(root, checkpoint.name, folder):
        if folder.is_file():
            checkpoint.graft.parent.mkdir(exist_ok=True)
        with owning(checkpoint.graft):  # Puts back an older graft, if a writer was killed in mid-swap.
            marks, spec = Marks(root, checkpoint.name), GraftSpec(residual_source.records(), settings.options())
            model = scan_one(checkpoint.reload(), marks, spec)
        if not redo.wants(model):
            return None
        is_final = model.is_grafted_from_undo
        source = _cleaned(model, residual_source) if is_final else Source.locate(folder)
        remembering = partial(_remembering_permanent_errors, marks, model, spec, residual_source)
        with remembering():
            plan = plan_graft(source, residual_source, spec.options)
        if will_be_scored:
            expect_scores(root, checkpoint.name)
        if search_scale:
            # An error in the search may be due to the evaluation's data, so it is not remembered.
            scale, curve = search_scale(source, spec.options)
            plan = plan_graft(source, residual_source, replace(spec.options, scale=scale))
            plan.report.scale_curve = curve
        with remembering():
            make_way = partial(_record_and_make_way, plan, model) if is_final else partial(_make_way, model)
            manifest = execute(plan, model.graft, choose_kernel(settings.device), progress, make_way)
        store_entry(root, checkpoint.name, GraftFailure())
        marks.forget(checkpoint.name, "damaged", "read-back", "pruned", "pruning")
        if is_final:
            marks.mark(checkpoint.name, "read-back", read_back_key(model.graft, manifest))
        else:
            marks.forget(checkpoint.name, "cleaned", "deleting", "earned", "left")
        with owning(model.graft):
            for older in superseded(model.graft, manifest):
                discard(older)
        return manifest


def _cleaned(model: CheckpointModel, residual_source: ResidualSource) -> Source:
    """Returns the weights of a cleaned-up checkpoint, as its graft and its undo record give them."""
    place = model.checkpoint.path
    graft = graft_in(place) if model.facts.was_cleaned_in_place else model.graft
    if (cleaned := find_cleaned(str(place), graft, None)) is None:
        raise no_record(place if graft == graft_in(place) else graft)
    return replace(cleaned, given=residual_source.pinned())


@contextmanager
def _remembering_permanent_errors(
    marks: Marks, model: CheckpointModel, spec: GraftSpec, residual_source: ResidualSource
) -> Iterator[None]:
    """Stores an InputError from grafting in the checkpoint's record, so that the graft is not tried again in vain.

    The error is not stored if the checkpoint or an input changed while it was read.
    """
    checkpoint = model.checkpoint
    try:
        yield
    except InputError as error:
        if model.is_grafted_from_undo:  # A cleaned-up checkpoint is grafted again only when the user asks.
            raise
        if checkpoint.fingerprint() != model.fingerprint:
            raise TransientError(f"{checkpoint.path}: changed while it was read. Is something writing it?") from error
        if residual_source.records() != spec.inputs:
            raise TransientError(f"{checkpoint.path}: an input changed while it was read ({error})") from error
        with suppress(OSError):  # The error itself matters more than remembering it.
            if isinstance(error, NotFiniteError):
                prove_finite(checkpoint, marks)
            message = str(error).encode(errors="backslashreplace").decode()
            store_entry(marks.root, checkpoint.name, GraftFailure(key=spec.key(model.fingerprint), message=message))
        raise


def _record_and_make_way(plan: Plan, model: CheckpointModel, new: Path, manifest: Manifest) -> None:
    """Writes the undo record for a new graft of a cleaned-up checkpoint, and only then lets the old graft go.

    The old graft and its undo record are the checkpoint's only copy, until the new pair is shown to rebuild it.
    """
    from regraft.graft.recompute import check_against_source
    from regraft.graft.undo.recording import Recording

    verify_unedited(new)
    check_against_source(new, manifest, plan)
    recording = Recording(model.checkpoint.root, plan, new, manifest, exact=True)
    folder = record_folder(model.graft, manifest)
    if folder.is_dir():  # The weights have not changed, or an interrupted run got this far.
        recording.prove(folder)
    else:
        recording.commit(folder)
    _make_way(model, new, manifest)


def _make_way(model: CheckpointModel, new: Path, manifest: Manifest) -> None:
    """Renames aside whatever is in a new graft's place and must not be lost.

    An older graft is left there to be replaced only if it was made from the same checkpoint, and holds no file of the
    user's.
    """
    out, graft = model.graft, model.graft_facts
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    with suppress(DamagedOutputError):
        older = read_manifest(out) if (out / MANIFEST).is_file() else None
        is_same_source = graft.made_from == manifest.inputs["checkpoint"].fingerprint
        was_cleaned = graft.undo_record or graft.undo_flaw or graft.made_from in model.facts.cleaned
        # Other times and the same values: the run was copied.
        is_same_source |= bool(older and not was_cleaned and graft_hash(older) == graft_hash(manifest))
        if older and older == graft.manifest and is_same_source:
            if not (strangers := foreign_files(out, older)):
                return
            if model.is_grafted_from_undo:  # With the graft aside, a kill would leave none in place.
                kept = unused_sibling(out, "edited")
                for name in strangers:
                    os.renames(out / name, kept / name)
                log.warning("%s: %s, which regraft did not write, is now in %s", out, few(strangers), kept.name)
                return
    aside = unused_sibling(out, "old")
    out.rename(aside)
    sync(out.parent)
    log.warning("%s: what was there is now in %s", out, aside.name)


def drop_caches(checkpoint: Checkpoint, residual_source: ResidualSource) -> None:
    """Evicts the weights that a graft read and wrote from the page cache."""
    for folder in (
        checkpoint.path,
        checkpoint.graft,
        *(source.folder for source in residual_source.by_role().values()),
    ):
        with suppress(OSError):
            for path in (folder, *folder.glob("*")):
                if path.suffix in (".safetensors", ".bin", ".ckpt"):
                    drop_from_cache(path)

"""One checkpoint's graft, and its read-back, each under the checkpoint's lock."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

from regraft.checkpoints.checkpoint import Checkpoint
from regraft.checkpoints.model_files import GRAFT_FOLDER, fingerprint
from regraft.errors import DamagedOutputError, InputError, PassingError, RegraftError, explaining_os_errors
from regraft.evaluate.judge import Judge
from regraft.graft.destination import foreign_files
from regraft.graft.execute import execute
from regraft.graft.manifest import Manifest, read_manifest
from regraft.graft.plan import plan_graft
from regraft.graft.settings import GraftSettings
from regraft.graft.sources import Donors, Source
from regraft.graft.verify import verify_output
from regraft.root.journal import Journal, lock_in
from regraft.root.scores import expect_card
from regraft.root.survey import State, examine, manifest_key
from regraft.root.wanted import Wanted
from regraft.storage import drop_from_cache, owning, sync
from regraft.weights.blocks import Progress
from regraft.weights.compute import choose_kernel

log = logging.getLogger(__name__)


def graft_in_place(
    checkpoint: Checkpoint,
    donors: Donors,
    settings: GraftSettings,
    redo: bool,
    progress: Progress | None,
    judge: Judge | None,
) -> Manifest | None:
    """Graft into the checkpoint's own folder. None if it turns out not to need it."""
    folder, root = checkpoint.path, checkpoint.path.parent
    with explaining_os_errors(folder), lock_in(root, checkpoint.name, folder):
        with owning(folder / GRAFT_FOLDER):  # Puts back an older graft, if a writer was killed in mid-swap.
            journal, wanted = Journal(root), Wanted(donors.records(), settings.options())
            entry = examine(checkpoint.afresh(), journal, wanted)
        if entry.state not in (State.PENDING, *((State.GRAFTED, State.FAILED) if redo else ())):
            return None
        remembering = partial(_remembering_lasting_faults, journal, checkpoint, entry.fingerprint, wanted)
        with remembering():
            plan = plan_graft(Source.locate(folder), donors, wanted.options)
        if judge:
            expect_card(root, checkpoint.name)
        if judge and settings.scale == "auto":  # Its faults may lie in the evaluation's data, so none is remembered.
            scale, curve = judge.search(folder, wanted.options, settings.search)
            plan = plan_graft(Source.locate(folder), donors, replace(wanted.options, scale=scale))
            plan.report.scale_curve = curve
        with remembering():
            make_way = partial(_make_way, cleaned_fingerprints=journal.keys(checkpoint.name, "cleaned"))
            manifest = execute(plan, entry.graft, choose_kernel(settings.device), progress, make_way)
        journal.forget(checkpoint.name, "failed", "damaged", "cleaned", "pruned")
        return manifest


@contextmanager
def _remembering_lasting_faults(
    journal: Journal, checkpoint: Checkpoint, before: str, wanted: Wanted
) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if fingerprint(checkpoint.path) != before:
            raise PassingError(f"{checkpoint.path}: changed while it was read. Is something writing it?") from error
        with suppress(OSError):  # The fault itself is the news.
            journal.forget(checkpoint.name, "failed")
            journal.mark(checkpoint.name, "failed", wanted.key(before), str(error))
        raise


def _make_way(out: Path, cleaned_fingerprints: set[str]) -> None:
    """Rename aside whatever is at `out`, unless it is wholly ours and can be made again."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    with suppress(RegraftError):
        manifest = read_manifest(out)
        source = manifest.inputs.get("checkpoint")
        if source and source.fingerprint not in cleaned_fingerprints and not foreign_files(out, manifest):
            return
    aside = next(path for number in count(1) if not (path := out.with_name(f"{out.name}.old-{number}")).exists())
    out.rename(aside)
    sync(out.parent)
    log.warning("%s: what was there is now in %s", out, aside.name)


def read_back(checkpoint: Checkpoint, progress: Progress | None = None) -> None:
    """A graft that fails is marked, and so is made again."""
    root, graft = checkpoint.path.parent, checkpoint.path / GRAFT_FOLDER
    with explaining_os_errors(graft), lock_in(root, checkpoint.name, checkpoint.path, wait=True):
        journal = Journal(root)
        if journal.keys(checkpoint.name, "pruned"):  # Another process's retention got here first.
            return
        try:
            verify_output(graft, progress=progress)
        except DamagedOutputError:
            journal.mark(checkpoint.name, "damaged", manifest_key(graft))
            raise


def drop_caches(checkpoint: Checkpoint, donors: Donors) -> None:
    for folder in (
        checkpoint.path,
        checkpoint.path / GRAFT_FOLDER,
        *(each.folder for each in donors.by_role().values()),
    ):
        with suppress(OSError):
            for path in folder.iterdir():
                if path.suffix in (".safetensors", ".bin"):
                    drop_from_cache(path)

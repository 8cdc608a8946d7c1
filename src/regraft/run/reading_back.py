"""Reads a graft back from the disk, and marks it as sound or as damaged."""

from functools import partial
from pathlib import Path

from regraft.checkpoints.weights.blocks import Progress
from regraft.core.errors import DamagedOutputError, explaining_os_errors
from regraft.graft.manifest import MANIFEST
from regraft.graft.verify import check_as_served, verify_unedited
from regraft.run.context import RunContext
from regraft.run.facts import manifest_key, read_back_key
from regraft.run.locks import lock_in
from regraft.run.marks import Marks
from regraft.run.scores import graft_path


def read_back(root: Path, name: str, progress: Progress | None = None) -> None:
    """Checks every file of a model's graft. A graft that fails is marked as damaged, and so is made again."""
    graft = graft_path(root, name)
    with explaining_os_errors(graft), lock_in(root, name, root / name, wait=True):
        marks = Marks(root, name)
        if marks.keys(name, "pruned") and not (graft / MANIFEST).exists():
            return  # The retention of another process has deleted the graft.
        try:
            manifest = verify_unedited(graft, progress)
            check_as_served(graft, manifest)
        except DamagedOutputError:
            marks.mark(name, "damaged", manifest_key(graft))
            raise
        marks.mark(name, "read-back", read_back_key(graft, manifest))


def read_back_in(context: RunContext, name: str) -> None:
    """Reads a model's graft back from the disk, and checks it against its manifest.

    That runs in a child process if a trainer is running or a cluster is in use, and else in this process.
    """
    call, pool = partial(read_back, context.root, name), context.pool
    if context.nodes or pool.beside_trainer.is_set():  # Only a process of its own can have a lower priority.
        pool.call(name, call, nodes=context.nodes)
    else:
        pool.call_here(call, lambda done, total: None)

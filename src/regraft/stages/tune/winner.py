"""Writes the best blend of the tuning search to ROOT/tuned.

An earlier tuned model is deleted only if it can be made again.
"""

import logging
from collections.abc import Collection
from functools import partial
from pathlib import Path

from regraft.checkpoints.weights.recipe import Kernel
from regraft.core.errors import InputError
from regraft.core.storage import owning, sync, unused_sibling
from regraft.graft.destination import foreign_files
from regraft.graft.execute import execute
from regraft.graft.manifest import MANIFEST, Manifest
from regraft.graft.plan import Plan
from regraft.graft.verify import verify_unedited
from regraft.run.facts import GraftFacts, read_graft
from regraft.run.marks import Marks
from regraft.run.scores import TUNED, content_key, expect_scores, link_best, linked_best
from regraft.run.tuning import read_tuning

log = logging.getLogger(__name__)


def check_destination(root: Path) -> None:
    """Raises if ROOT/tuned cannot be replaced. It is called before the search, so that no trial is in vain."""
    out = root / TUNED
    with owning(out):  # Puts back an older one, if a writer was killed in mid-swap.
        is_empty = out.is_dir() and not any(out.iterdir())
        if out.is_symlink() or (out.exists() and not is_empty and not (out / MANIFEST).is_file()):
            raise InputError(f"{out}: is where the tuned model goes, and regraft did not write it. Move it elsewhere.")
        if refusal := read_graft(out, TUNED, Marks(root, TUNED)).refusal:
            raise InputError(refusal)


def write_winner(root: Path, plan: Plan, kernel: Kernel, readable: Collection[str | None]) -> Manifest:
    """Writes the search's best blend to ROOT/tuned, unless that very blend is there already.

    `readable` has the fingerprints of the checkpoints whose weights can still be read.
    """
    marks = Marks(root, TUNED)
    older = read_graft(root / TUNED, TUNED, marks)
    expect_scores(root, TUNED)
    is_sound = not (older.flaw or older.edited)
    if older.manifest and is_sound and (older.manifest.inputs, older.manifest.options) == (plan.inputs, plan.options):
        return older.manifest
    manifest = execute(plan, root / TUNED, kernel, make_way=partial(_make_way, root, older, readable))
    marks.forget(TUNED, "damaged", "read-back")
    return manifest


def _make_way(root: Path, older: GraftFacts, readable: Collection[str | None], new: Path, _: Manifest) -> None:
    """Renames an earlier ROOT/tuned aside, unless it can be made again and holds no file of the user's."""
    out, tuning = root / TUNED, read_tuning(root)
    if not out.exists() or not any(out.iterdir()):
        return
    verify_unedited(new)
    if linked_best(root) == TUNED:  # The new one has not passed the gate yet.
        link_best(root, None)
    if older.manifest and tuning and tuning.model == content_key(older.manifest):
        can_be_made_again = all(checkpoint.fingerprint in readable for checkpoint in older.manifest.checkpoints)
        if can_be_made_again and not foreign_files(out, older.manifest):
            return
    out.rename(aside := unused_sibling(out, "old"))
    sync(root)
    log.warning("%s: what was there is now in %s", out, aside.name)

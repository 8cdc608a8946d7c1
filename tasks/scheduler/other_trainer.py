"""What can be known about a trainer that regraft did not start."""

import time
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.model_files import weight_files
from regraft.run.activity import trainer_at_work
from regraft.run.locks import held_locks, trainer_lock


def may_be_running(newest: Checkpoint, quiet_limit: float) -> bool:
    """True if the trainer that saved the checkpoint `newest` may still be running.

    It is not if that was its last step, or if the checkpoint is older than `quiet_limit` seconds. A limit of 0 means
    none.
    """
    return not newest.is_end_of_run and (not quiet_limit or time.time() - newest.last_change < quiet_limit)


def sign_of_life(root: Path) -> str | None:
    if any(held_locks(root, trainer_lock())):
        return "it holds its lock"
    return trainer_at_work(root)


def rotation_warning(newest: Checkpoint) -> str | None:
    """Returns a warning about save_total_limit, if the checkpoint does not record its trainer's settings."""
    if newest.trainer_setting("output_dir") is not None:
        return None
    return (
        "If the trainer sets save_total_limit, it deletes whole checkpoint folders, and their grafts with them. "
        "Unset it and let --cleanup free the space, or keep the grafts elsewhere with --out DIR."
    )


def why_grafts_would_be_lost(newest: Checkpoint) -> str | None:
    """Returns an error message if the trainer would delete checkpoint folders with their grafts, and else None.

    That is so if it has steps left, and has `save_total_limit` set.
    """
    limit, folder = newest.trainer_setting("save_total_limit"), newest.path.parent
    if not (isinstance(limit, int) and limit > 0) or newest.is_end_of_run:
        return None
    # A trainer that stops early is short of its last step, but it then saves its final model beside its checkpoints.
    if any((folder / name).stat().st_mtime_ns >= newest.written_ns for name in weight_files(folder)[:1]):
        return None
    return (
        f"{folder}: its trainer has save_total_limit={limit}, so it would delete the checkpoint folders with the "
        "grafts in them. Keep the grafts elsewhere with --out DIR (merge.out in a config). Or resume the trainer "
        "without that limit, and run this again once it has saved a checkpoint; --cleanup then frees the space."
    )

"""What can be known about a trainer that regraft did not start."""

import time
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.model_files import weight_files
from regraft.run.activity import trainer_at_work
from regraft.run.locks import held_locks, trainer_lock


def may_be_running(newest: Checkpoint, quiet_limit: float) -> bool:
    """True unless this is the trainer's last checkpoint, or is older than `quiet_limit` seconds. 0 means no limit."""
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
    """Returns a refusal if the trainer has steps left, and is known to delete older checkpoint folders as it saves."""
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

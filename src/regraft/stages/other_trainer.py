"""What can be known of a trainer that is not ours."""

import time
from pathlib import Path

from regraft.layouts.checkpoint import Checkpoint
from regraft.publish.activity import trainer_at_work
from regraft.rundir.markers import held_locks, trainer_lock


def may_be_running(newest: Checkpoint, quiet_limit: float) -> bool:
    """With a `quiet_limit` of 0, no silence is too long."""
    return not newest.is_end_of_run and (not quiet_limit or time.time() - newest.last_change < quiet_limit)


def sign_of_life(root: Path) -> str | None:
    if any(held_locks(root, trainer_lock())):
        return "it holds its lock"
    return trainer_at_work(root)


def rotation_warning(newest: Checkpoint) -> str | None:
    limit, is_known = newest.trainer_setting("save_total_limit"), newest.trainer_setting("output_dir") is not None
    if is_known and not limit:
        return None
    cause = f"The trainer has save_total_limit={limit}, so it" if limit else "If the trainer sets save_total_limit, it"
    return (
        f"{cause} deletes whole checkpoint folders, grafted or not, and their grafts with them. "
        "Unset it and let --cleanup free the space, or keep the grafts elsewhere with --out DIR."
    )

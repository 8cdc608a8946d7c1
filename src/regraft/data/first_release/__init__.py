"""The sequences of a run that the first release began. It resumes on the very same, so nothing here may change."""

from pathlib import Path

from regraft.checkpoints.layouts.discovery import find_checkpoints, newest_complete
from regraft.checkpoints.layouts.trainer import STATE, TrainerCheckpoint

# The callback whose name a later release's trainer leaves in each trainer_state.json, where no backup can lose it.
SIGN = "DataOrder2"
# Trainer has these arguments on by default. regraft's trainer has always turned both off, whatever the config says.
_ALWAYS_TURNED_OFF = ("logging_nan_inf_filter", "remove_unused_columns")


def saved_by_it(checkpoint: Path) -> bool:
    """True if regraft's own trainer saved the checkpoint, and left no `SIGN` in it.

    Only the checkpoint is asked, because the first release's backups hold nothing else of a run.
    """
    saved = TrainerCheckpoint(checkpoint, None)
    if not (checkpoint / STATE).is_file() or SIGN in (saved.state.get("stateful_callbacks") or {}):
        return False
    return all(saved.trainer_setting(name) is False for name in _ALWAYS_TURNED_OFF)


def began(root: Path) -> bool:
    newest = newest_complete(find_checkpoints(root))
    return newest is not None and saved_by_it(newest.path)

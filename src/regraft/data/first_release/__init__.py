"""The sequences of a run that the first release began. It resumes on the very same, so nothing here may change."""

from pathlib import Path

from regraft.layouts.discovery import find_checkpoints, newest_complete
from regraft.storage import read_json

# The callback whose name a later release's trainer leaves in each trainer_state.json, where no backup can lose it.
SIGN = "DataOrder2"


def saved_by_it(checkpoint: Path) -> bool:
    state = checkpoint / "trainer_state.json"
    return state.is_file() and SIGN not in (read_json(state).get("stateful_callbacks") or {})


def began(root: Path) -> bool:
    newest = newest_complete(find_checkpoints(root))
    return newest is not None and saved_by_it(newest.path)

"""Removes what a graft or a clean-up that was killed left beside a checkpoint."""

import logging
from contextlib import suppress
from pathlib import Path

from regraft.checkpoints.discovery import find_checkpoints
from regraft.checkpoints.model_files import GRAFT_FOLDER
from regraft.errors import BusyError
from regraft.root.journal import lock_in
from regraft.storage import has_litter, owning

log = logging.getLogger(__name__)


def remove_litter(root: Path) -> None:
    for checkpoint in find_checkpoints(root):
        if has_litter(graft := checkpoint.path / GRAFT_FOLDER):
            with suppress(BusyError, FileNotFoundError), lock_in(root, checkpoint.name, checkpoint.name), owning(graft):
                log.info("%s: removed what an interrupted run left", checkpoint.name)

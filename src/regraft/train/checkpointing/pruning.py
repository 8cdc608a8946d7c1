"""Deletes a hand-written training loop's older checkpoints after each save, as its `retention` settings say."""

import logging
from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pydantic import ValidationError

from regraft.checkpoints.layouts.model_files import GRAFT_FOLDER
from regraft.core.errors import RegraftError, UsageError
from regraft.run.keeping import Stages
from regraft.run.locks import WATCH_LOCK, held_locks
from regraft.run.retention.delete import clean
from regraft.run.retention.settings import RetentionSettings
from regraft.run.run_file import read_run_settings
from regraft.train.checkpointing.choosing import saved_in

log = logging.getLogger(__name__)


def _all_stages() -> Stages:
    """Returns all stages of a run, such as backup, each of which can forbid deleting a checkpoint that it still needs.

    The stages import this package, so their list is looked up by name and not imported.
    """
    return Stages(resolve_name("regraft.flows.stages:STAGES"))


class Pruner:
    """Deletes the older checkpoints of a hand-written training loop.

    A checkpoint that has no graft is deleted only if there is no sign that `regraft run` or `regraft merge` will graft
    it.
    """

    def __init__(self, root: Path, given: Mapping[str, Any]) -> None:
        self._root, self._has_explained = root, False
        try:
            self._settings = RetentionSettings.model_validate({"prune_ungrafted": True, **given})
        except ValidationError as error:
            problems = "; ".join(
                f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()
            )
            raise UsageError(f"retention: {problems}. Write it as {{'checkpoints': {{'latest': 3}}}}.") from None

    def prune(self) -> None:
        """Deletes the checkpoints that the retention settings do not keep. A failure is only logged."""
        settings, saved = self._settings, saved_in(self._root)
        if reason := self._why_grafts_are_awaited([save.path for save in saved]):
            settings = settings.model_copy(update={"prune_ungrafted": False})
            if self._settings.prune_ungrafted and not self._has_explained:
                log.warning("%s: retention keeps each checkpoint until it is grafted, since %s", self._root, reason)
                self._has_explained = True
        try:
            clean(
                self._root, None, settings, _all_stages(), spared=[save.name for save in saved if save.kind == "epoch"]
            )
        except RegraftError as error:
            log.error("nothing was deleted: %s", error)

    def _why_grafts_are_awaited(self, folders: list[Path]) -> str | None:
        models = read_run_settings(self._root).get("model") or {}
        if models.get("instruct") or models.get("residual"):
            return "`regraft run` grafts them"
        if any(held_locks(self._root, WATCH_LOCK)):
            return "`regraft merge` is at work there"
        if grafted := next((folder for folder in folders if (folder / GRAFT_FOLDER).exists()), None):
            return f"{grafted.name} has a graft. Run `regraft merge`, or move {GRAFT_FOLDER}/ elsewhere"
        return None

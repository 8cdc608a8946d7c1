"""Applies the retention policy of a hand-written loop, after each of its saves."""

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
    """Returns the stages, whose holds bind a loop's clean-up as they bind any other.

    They are built on top of this package, so their list is looked up by name and not imported.
    """
    return Stages(resolve_name("regraft.flows.stages:STAGES"))


class Pruner:
    """Deletes a loop's older checkpoints. One with no graft goes only while nothing suggests that it is to get one."""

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
        """Deletes what the policy allows. A failure is logged, and does not stop the loop."""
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

"""Reads Megatron-LM's checkpoint folders, `iter_NNNNNNN`, in the `torch_dist` format.

Megatron ends each save by writing the step into its tracker file, latest_checkpointed_iteration.txt.
"""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.megatron_model import (
    END_MARKER,
    is_megatron,
    model_tensors,
    read_equivalent,
    saved_arguments,
)
from regraft.checkpoints.weights import dcp
from regraft.checkpoints.weights.index import Weights
from regraft.checkpoints.weights.tensors import Tensor
from regraft.core.errors import InputError
from regraft.core.storage import read_json, replace_file

PREFIX = "iter_"
TRACKER = "latest_checkpointed_iteration.txt"
_TRAIN_STATE = "train_state.pt"
_NUMBERED = re.compile(rf"{PREFIX}[0-9]+")
_OWN_FILE = re.compile(r"[^/]+\.distcp|\.metadata|metadata\.json|common\.pt|train_state\.pt|run_config\.yaml")


class MegatronCheckpoint(Checkpoint):
    series = (PREFIX,)
    end_markers = (dcp.METADATA, END_MARKER)
    is_exportable = True

    @classmethod
    def detect(cls, folder: Path) -> bool:
        return _NUMBERED.fullmatch(folder.name) is not None or is_megatron(folder)

    @classmethod
    def is_named(cls, name: str) -> bool:
        return re.fullmatch(rf"{PREFIX}[0-9]{{7}}", name) is not None

    @classmethod
    def open(cls, folder: Path, *, read_once: bool = False) -> Weights:
        return read_equivalent(folder) if is_megatron(folder) else super().open(folder, read_once=read_once)

    @classmethod
    def derived_config(cls, folder: Path) -> dict[str, Any] | None:
        return (read_equivalent(folder).config or {}) if is_megatron(folder) else None

    @property
    def pointers(self) -> dict[str, str]:
        return {TRACKER: str(self.step)}

    def trainer_setting(self, name: str) -> Any:
        return self._arguments.get(name)

    @cached_property
    def _entries(self) -> dict[str, Any]:
        return dcp.read_dcp(self.path)

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        with suppress(InputError, OSError):
            return saved_arguments(self.path, self._entries)
        return {}

    @classmethod
    def _tensors(cls, folder: Path) -> dict[str, Tensor]:
        """Returns the tensors under Megatron's names, so that any architecture can be resumed and pruned."""
        return model_tensors(dcp.read_dcp(folder))

    def _check_complete(self) -> str | None:
        if any(self.path.glob("mp_rank_*")):
            return "it is in Megatron's older format. Save with --ckpt-format torch_dist"
        if END_MARKER not in self.contents:
            return f"it has no {END_MARKER}, which Megatron writes after the weights"
        read_json(self.path / END_MARKER)
        if self.step is not None and self.name.startswith(PREFIX) and tracked_step(self.path.parent) < self.step:
            return f"{TRACKER} has not reached it yet, so Megatron may still be saving it"
        return self._check_weights()

    def _check_resumable(self) -> str | None:
        if problem := self.why_incomplete:
            return problem
        arguments = saved_arguments(self.path, self._entries)
        return "it was saved with --no-save-optim" if arguments.get("no_save_optim") else None

    def _owns(self, name: str) -> bool:
        return _OWN_FILE.fullmatch(name) is not None


def tracked_step(root: Path) -> int:
    """Returns the step in Megatron's latest_checkpointed_iteration.txt, or -1 if it is missing or has no number."""
    with suppress(FileNotFoundError, ValueError):
        return int((root / TRACKER).read_text())
    return -1


def point_trackers_at(root: Path, resume: Checkpoint | None) -> None:
    """Makes Megatron resume from the checkpoint `resume`, or from none, by rewriting or removing two files in `root`.

    Megatron loads whichever checkpoint latest_checkpointed_iteration.txt and latest_train_state.pt name. Those two
    files hold nothing that the checkpoint does not, so rewriting them loses nothing.
    """
    newer_tracker = root / f"latest_{_TRAIN_STATE}"
    if resume and (resume.path / _TRAIN_STATE).exists():
        replace_file(newer_tracker, (resume.path / _TRAIN_STATE).read_bytes())
    else:
        newer_tracker.unlink(missing_ok=True)
    if resume:
        replace_file(root / TRACKER, str(resume.step).encode())
    else:
        (root / TRACKER).unlink(missing_ok=True)

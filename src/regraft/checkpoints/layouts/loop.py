"""Reads the checkpoints that a hand-written loop saves with `regraft.Checkpointing` or the class it replaces.

Their folders are named `recent_…`, `epoch_…` and `best_…`.
"""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.trainer import STATE
from regraft.checkpoints.weights.blocks import record_of_file
from regraft.core.errors import InputError
from regraft.core.storage import read_json, refuse_later_format

RECORD = "regraft-checkpoint.json"
FORMAT_VERSION = 1
LOG = "_checkpoint_log.tsv"
KINDS = ("recent", "epoch", "best")  # One save writes its folders in this order.
NAME = re.compile(r"(?:(recent|best)_)?epoch_([0-9]+)(?:_step_([0-9]+))?_tokens_.*_val=([^_]*)(?:_[0-9]+)?")


class LoopCheckpoint(Checkpoint):
    """One checkpoint folder that a hand-written training loop saved with `Checkpointing`.

    One call of `save_checkpoint` can write up to three folders. Here `step` is not a training step: it counts those
    calls, so all folders of one call share it.
    """

    end_markers = (STATE,)
    numbers_itself = True

    def __init__(self, path: Path, save: int | None, best: str | None = None) -> None:
        super().__init__(path, save)
        found = NAME.fullmatch(path.name)
        assert found
        self.kind, self.epoch, self._loss, self._best = found[1] or "epoch", int(found[2]), found[4], best
        self.ordinal = save

    @classmethod
    def detect(cls, folder: Path) -> bool:
        return cls.is_named(folder.name)

    @classmethod
    def is_named(cls, name: str) -> bool:
        return NAME.fullmatch(name) is not None

    @classmethod
    def in_order(cls, steps: Mapping[Path, int | None]) -> list[Self]:
        root = next(iter(steps)).parent
        saves = _saves(root, [path.name for path in steps])
        best = next((name for name in reversed(saves) if name.startswith("best")), None)
        return [cls(root / name, save, best) for name, save in saves.items()]

    @property
    def needed_by_trainer(self) -> str | None:
        return self._best

    def own_score(self, metric: str) -> float | None:
        with suppress(ValueError, TypeError, InputError, OSError):
            by_name = metric in ("eval_loss", "val_loss")  # The loss in the folder's name survives a clean-up.
            score = float(self._loss if by_name else read_json(self.path / STATE).get(metric, "nan"))
            return score if math.isfinite(score) else None
        return None

    def why_damaged(self) -> str | None:
        """Returns why the checkpoint is damaged, or None. It reads back every file that has a recorded hash."""
        if problem := self.why_state_is_not_whole if self.kind == "recent" else self.why_incomplete:
            return problem
        for name, expected in _record(self.path).get("files", {}).items():
            if vars(record_of_file(self.path / name)) != expected:
                return f"{name} does not match its hash"
        return None

    def _check_complete(self) -> str | None:
        if STATE not in self.contents:
            return f"it has no {STATE}, which is written last"
        read_json(self.path / STATE)
        return self._check_sizes(training_state=False) or self._check_weights()

    def _check_resumable(self) -> str | None:
        if self.kind != "recent":
            return "only a recent checkpoint holds the optimizer"
        return self._check_sizes(training_state=True) or self._check_torch_files("optimizer.pt")

    def _check_sizes(self, *, training_state: bool) -> str | None:
        for name, expected in _record(self.path).get("files", {}).items():
            is_whole = name in self.contents and self.contents[name].st_size == expected["size"]
            if name.endswith((".pt", ".pth")) == training_state and not is_whole:
                return f"{name} is missing, or not of the size that was saved"
        return None

    def _owns(self, name: str) -> bool:
        return name == RECORD or super()._owns(name)


def _record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD).is_file():
        return {}
    record = read_json(folder / RECORD)
    refuse_later_format(folder / RECORD, record.get("format_version"), FORMAT_VERSION)
    files = record.get("files")
    sound = isinstance(files, dict) and all(isinstance(file, dict) and "size" in file for file in files.values())
    if not sound or not isinstance(record.get("save"), int):
        raise InputError(f"{folder / RECORD}: is damaged. Restore it from a copy of the checkpoint.")
    return record


def logged_saves(root: Path) -> dict[str, int]:
    """Returns, by checkpoint folder's name, the number of the save that wrote it, from `_checkpoint_log.tsv`.

    Every save writes one `recent` folder, so the saves are numbered by counting those.
    """
    saves: dict[str, int] = {}
    count = 0
    with suppress(FileNotFoundError):
        for line in (root / LOG).read_text(errors="replace").splitlines():
            if NAME.fullmatch(name := line.rpartition("\t")[2].strip()):
                count += name.startswith("recent")
                saves[name] = count
    return saves


def _saves(root: Path, names: Sequence[str]) -> dict[str, int]:
    """Returns, by checkpoint folder's name, the number of the save that wrote the folder, oldest first.

    The number comes from the folder's regraft-checkpoint.json, or else from the run's `_checkpoint_log.tsv`. A folder
    that is in neither is numbered after the folder before it, by epoch and step.
    """
    logged, saves = logged_saves(root), {}
    reached, before = 0, None
    for name in sorted(names, key=_place):
        stored = None
        with suppress(InputError, OSError):
            stored = _record(root / name).get("save")
        saves[name] = reached = stored or logged.get(name) or reached + (_place(name)[:2] != before)
        before = _place(name)[:2]
    return {name: saves[name] for name in sorted(names, key=lambda name: (saves[name], _place(name)[2], name))}


def _place(name: str) -> tuple[int, float, int]:
    found = NAME.fullmatch(name)
    assert found
    # Step 0 is the end of the epoch.
    return int(found[2]), int(found[3] or 0) or math.inf, KINDS.index(found[1] or "epoch")

"""Reads PyTorch Lightning's checkpoints, `epoch=E-step=S.ckpt`.

Each is one file, which holds the optimizer too, and which gets its name only when it is completely written.
"""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.model_files import fingerprint_of_files
from regraft.checkpoints.layouts.places import FILE_SUFFIX
from regraft.checkpoints.layouts.sharded import DistributedCheckpoint, ZeroCheckpoint
from regraft.checkpoints.weights.index import Weights, state_dict_in
from regraft.checkpoints.weights.pickles import read_torch_file
from regraft.checkpoints.weights.tensors import SourceFile
from regraft.core.errors import InputError

_NAME = re.compile(r"[^.].*(?<![a-z])(epoch|step)=[0-9]+.*|(epoch|step)=[0-9]+.*|(last|best)(-v[0-9]+)?")
_STEP = re.compile(r"(?<![a-z])step=([0-9]+)")


class _About(NamedTuple):
    step: int | None
    has_optimizer: bool
    best: str | None


class LightningCheckpoint(Checkpoint):
    """A PyTorch Lightning checkpoint, which is a single `.ckpt` file.

    The checkpoint's name is the file's name without `.ckpt`, and its graft is in a folder of that name.
    """

    def __init__(self, path: Path, step: int | None) -> None:
        super().__init__(path, step)
        self.name, self.folder = path.name.removesuffix(FILE_SUFFIX), path.parent

    @classmethod
    def detect(cls, folder: Path) -> bool:
        return folder.suffix == FILE_SUFFIX and not folder.is_dir()

    @classmethod
    def found_among(cls, folder: Path, names: Collection[str]) -> list[Checkpoint]:
        """Returns the Lightning checkpoints among the entries `names` of `folder`, oldest first.

        A name without `.ckpt` is the folder that holds a checkpoint's graft, and stands for that checkpoint.
        """
        stems = {name.removesuffix(FILE_SUFFIX) for name in names}
        paths = [folder / (stem + FILE_SUFFIX) for stem in sorted(stems) if _NAME.fullmatch(stem)]
        steps = {path: int(found[1]) if (found := _STEP.search(path.name)) else None for path in paths}
        saves: list[Checkpoint] = []
        for path, step in steps.items():
            is_link = path.is_symlink() and path.resolve().parent == folder.resolve()
            # `last.ckpt` is usually a second copy of the newest save, and is then skipped.
            if not is_link and (step is not None or _step_inside(path) not in {*steps.values()} - {None}):
                sharded = (layout for layout in (ZeroCheckpoint, DistributedCheckpoint) if layout.detect(path))
                saves.append((next(sharded, ZeroCheckpoint) if path.is_dir() else cls)(path, step))
        return sorted(saves, key=lambda save: (save.step is None, save.step))

    @classmethod
    def open(cls, folder: Path, *, read_once: bool = False) -> Weights:
        file = SourceFile(folder)
        if read_once:
            file.read_once()
        if not (tensors := state_dict_in(read_torch_file(file, stand_ins=True), folder)):
            raise InputError(f"{folder}: holds no tensors under `state_dict`. Is it the right file?")
        return Weights(tensors, {}, folder.name)

    @classmethod
    def fingerprint_of(cls, folder: Path) -> str:
        return fingerprint_of_files([folder])

    @cached_property
    def contents(self) -> dict[str, os.stat_result]:
        with suppress(FileNotFoundError):
            return {self.path.name: self.path.lstat()}
        return {}

    @cached_property
    def gathered_files(self) -> list[str]:
        return list(self.contents)

    @property
    def needed_by_trainer(self) -> str | None:
        return _about(self.path, self.fingerprint()).best

    def _check_complete(self) -> str | None:
        return self._check_weights() if self.contents else f"{self.path.name} is gone"

    def _check_resumable(self) -> str | None:
        return None if _about(self.path, self.fingerprint()).has_optimizer else "it was saved with save_weights_only"

    def _owns(self, name: str) -> bool:
        return True


def _step_inside(path: Path) -> int | None:
    with suppress(InputError, OSError):
        return _about(path, fingerprint_of_files([path])).step
    return None


@lru_cache(maxsize=1024)
def _about(path: Path, fingerprint: str) -> _About:
    saved: Any = read_torch_file(SourceFile(path), stand_ins=True)
    saved = saved if isinstance(saved, dict) else {}
    callbacks = saved["callbacks"].values() if isinstance(saved.get("callbacks"), dict) else ()
    ranked = (state.get("best_model_path") for state in callbacks if isinstance(state, dict) and state.get("monitor"))
    best = next(
        (Path(best_path).name.removesuffix(FILE_SUFFIX) for best_path in ranked if isinstance(best_path, str)), None
    )
    step = saved.get("global_step")
    return _About(step if isinstance(step, int) else None, bool(saved.get("optimizer_states")), best)

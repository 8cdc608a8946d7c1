"""Reads the checkpoint folders, `global_step_N`, that verl's FSDP workers save: a file of DTensors for each rank.

Reinforcement learning puts the model in `actor/`, and supervised training in the folder itself.
"""

import re
from functools import cached_property
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.megatron import TRACKER, tracked_step
from regraft.checkpoints.layouts.model_files import CONFIG, SETTINGS_FILES, fingerprint_of_files, weight_files
from regraft.checkpoints.weights.dtensors import read_ranks
from regraft.checkpoints.weights.index import Weights, open_weights
from regraft.core.errors import InputError
from regraft.core.storage import read_json

_SETTINGS, _ACTOR, _FSDP = "huggingface", "actor", "fsdp_config.json"
_RANK = re.compile(r"(model|optim|extra_state)_world_size_([0-9]+)_rank_([0-9]+)\.pt")
_LOADER_STATE = re.compile(r"data(_[0-9]+)?\.pt")


class VerlCheckpoint(Checkpoint):
    """A checkpoint that the verl trainer wrote.

    A critic model, and a whole-model copy of the weights beside the ranks' shards, are not read. So clean-up never
    deletes them.
    """

    series = ("global_step_",)

    @classmethod
    def detect(cls, folder: Path) -> bool:
        model = _model_in(folder)
        return (model / _FSDP).is_file() or (model.name == _ACTOR and model.is_dir()) or bool(_ranks_in(model))

    @classmethod
    def open(cls, folder: Path, *, read_once: bool = False) -> Weights:
        model = _model_in(folder)
        if not (ranks := _ranks_in(model)):
            if _read_in(folder):
                return open_weights(model / _SETTINGS, read_once=read_once)
            raise InputError(
                f"{model}: has no model_world_size_W_rank_R.pt. Of verl's other back ends, only a gathered model is "
                "read: add hf_model to checkpoint.save_contents."
            )
        size = max(int(found[2]) for found in ranks)
        wanted = [f"model_world_size_{size}_rank_{rank}.pt" for rank in range(size)]
        if len({found[2] for found in ranks}) > 1:
            raise InputError(f"{model}: holds the ranks of two saves, with different world sizes. Move one save away.")
        if missing := next((name for name in wanted if not (model / name).is_file()), None):
            raise InputError(f"{model / missing}: this rank's shard is missing. Copy it from the node that wrote it.")
        tensors = read_ranks([model / name for name in wanted], read_once=read_once)
        return Weights(tensors, {}, f"the shards of verl's {size} ranks")

    @classmethod
    def settings_in(cls, folder: Path) -> Path:
        """Returns the folder of the config and tokenizer. Early versions of verl kept them beside the ranks' files."""
        model = _model_in(folder)
        return model if (model / CONFIG).is_file() else model / _SETTINGS

    @classmethod
    def fingerprint_of(cls, folder: Path) -> str:
        settings = (cls.settings_in(folder) / name for name in SETTINGS_FILES)
        return fingerprint_of_files([*_read_in(folder), *settings])

    @cached_property
    def gathered_files(self) -> list[str]:
        return []

    @cached_property
    def weight_files(self) -> list[str]:
        return sorted({str(path.relative_to(self.path)) for path in _read_in(self.path)} & self.contents.keys())

    @property
    def optimizer_files(self) -> list[str]:
        return [name for name in self.own_files if Path(name).name.startswith("optim_")]

    @property
    def pointers(self) -> dict[str, str]:
        return {TRACKER: str(self.step)}

    @property
    def process_count(self) -> int | None:
        return max((int(found[2]) for found in _ranks_in(_model_in(self.path))), default=None)

    @cached_property
    def _prefix(self) -> str:
        return "" if _model_in(self.path) == self.path else f"{_ACTOR}/"

    def _inside(self, name: str) -> str:
        return self._prefix + name

    def _check_complete(self) -> str | None:
        if not (config := self.settings_in(self.path) / CONFIG).is_file():
            return f"it has no {_SETTINGS}/{CONFIG}, which verl writes after the weights"
        read_json(config)
        if self.step is not None and 0 <= tracked_step(self.path.parent) < self.step:
            return f"{TRACKER} has not reached it yet, so verl may still be saving it"
        return self._check_weights()

    def _check_resumable(self) -> str | None:
        if not (size := self.process_count):
            return "it holds no rank's files"
        if tracked_step(self.path.parent) < (self.step or 0) and not any(map(_LOADER_STATE.fullmatch, self.contents)):
            return "it has no data.pt, which verl writes after every worker's files"
        names = (
            f"{kind}_world_size_{size}_rank_{rank}.pt" for kind in ("optim", "extra_state") for rank in range(size)
        )
        return self._check_torch_files(*map(self._inside, names))

    def _owns(self, name: str) -> bool:
        if _LOADER_STATE.fullmatch(name) or name in self.weight_files:
            return True
        if not name.startswith(self._prefix):
            return False
        name = name.removeprefix(self._prefix)
        # A gathered copy that stays needs the config and the tokenizer.
        if name.removeprefix(f"{_SETTINGS}/") in SETTINGS_FILES:
            return not self._unread_weights
        return name == _FSDP or _RANK.fullmatch(name) is not None

    @cached_property
    def _unread_weights(self) -> set[str]:
        gathered = weight_files(self.path / self._inside(_SETTINGS))
        return {self._inside(f"{_SETTINGS}/{name}") for name in gathered} - {*self.weight_files}


def _model_in(folder: Path) -> Path:
    return folder / _ACTOR if (folder / _ACTOR).is_dir() else folder


def _ranks_in(model: Path) -> list[re.Match[str]]:
    return [found for path in model.glob("model_world_size_*") if (found := _RANK.fullmatch(path.name))]


def _read_in(folder: Path) -> list[Path]:
    """Returns the weight files to read in a verl checkpoint: the ranks' shards, or else the whole-model files."""
    model = _model_in(folder)
    ranks = [model / found[0] for found in _ranks_in(model)]
    # A gathered copy with nothing else of the save beside it was left by clean-up, and is not the checkpoint's weights.
    is_saved = not ranks and any((model / name).exists() for name in (_FSDP, "dist_ckpt"))
    return [model / _SETTINGS / name for name in weight_files(model / _SETTINGS)] if is_saved else ranks

"""Defines `Checkpoint`, which tells whether a checkpoint is complete and whether training can resume from it.

The code that watches a run, resumes it and deletes its old checkpoints all relies on these same answers.
"""

import copy
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from regraft.checkpoints.layouts.model_files import (
    ADAPTER_CONFIG,
    SETTINGS_FILES,
    common_fingerprint,
    is_graft_or_its_sibling,
    is_training_file,
    weight_files,
)
from regraft.checkpoints.layouts.places import graft_inside
from regraft.checkpoints.layouts.reading import open_common_formats
from regraft.checkpoints.weights import dcp, zero
from regraft.checkpoints.weights.dtypes import F32
from regraft.checkpoints.weights.finite import find_divergence, glance_for_divergence
from regraft.checkpoints.weights.index import WEIGHT_FILES, Weights
from regraft.checkpoints.weights.pickles import is_whole_torch_file
from regraft.checkpoints.weights.tensors import SourceFile, Tensor
from regraft.core.errors import InputError, TransientError

_ZERO_SHARD = re.compile(r"\w+_(model|optim)_states\.pt")
_OPTIMIZER_ALONE = re.compile(r"optimizer\.(pt|bin)|optimizer(_0)?/.+")


class Glance(NamedTuple):
    """What a checkpoint's headers and a small sample of its values show."""

    values: int
    fp32_values: int
    not_finite: str | None  # The name of a tensor with NaN or infinity in the sample, if there is one.


class Checkpoint(ABC):
    """One checkpoint of a training run. Each subclass is a layout: the way in which one trainer writes its files.

    An instance is a snapshot of the folder. Each answer is worked out when it is first asked for, and then kept.
    """

    # The prefixes before the step in this layout's folder names, unless they are common ones.
    series: tuple[str, ...] = ()
    numbers_itself = False  # True if the folder names hold no step, so that `in_order` has to find the order.
    # True if transformers cannot load the layout, so that it is worth converting with no residual.
    is_exportable = False
    end_markers: tuple[str, ...] = ()  # Without any one of these, the folder is no longer complete.
    ordinal: int | None = None  # The number of this save in its run, if the layout counts its saves.

    def __init__(self, path: Path, step: int | None) -> None:
        self.path, self.name, self.step = path, path.name, step
        self.folder = path  # The folder that the names of the checkpoint's files are relative to.
        self.root, self.graft = path.parent, graft_inside(path)  # `find_checkpoints` changes both for `merge --out`.

    @classmethod
    @abstractmethod
    def detect(cls, folder: Path) -> bool:
        """True if the folder holds a checkpoint as this class's trainer writes it.

        A checkpoint that is half written, or whose files were deleted by clean-up, might not be recognised.
        """

    @classmethod
    def is_named(cls, name: str) -> bool:
        """True if a folder of this name is a checkpoint, whatever it holds."""
        return False

    @classmethod
    def found_among(cls, folder: Path, names: Collection[str]) -> list["Checkpoint"]:
        """Returns the checkpoints of this class's trainer among the entries `names` of `folder`, oldest first.

        Only a class whose checkpoints are not numbered folders, such as Lightning's files, needs to override this.
        """
        return []

    @classmethod
    def in_order(cls, steps: Mapping[Path, int | None]) -> list[Self]:
        """Returns a checkpoint for each of a run's folders, oldest first."""
        return [cls(path, step) for path, step in steps.items()]

    @classmethod
    def open(cls, folder: Path, *, read_once: bool = False) -> Weights:
        """Returns the model's tensors from the checkpoint in `folder`. Raises InputError if a file is incomplete."""
        return open_common_formats(folder, read_once=read_once)

    @classmethod
    def fingerprint_of(cls, folder: Path) -> str:
        """Returns a hash that changes when any file that holds the checkpoint's weights or settings is rewritten."""
        return common_fingerprint(folder)

    @classmethod
    def settings_in(cls, folder: Path) -> Path:
        """Returns the folder that holds the checkpoint's config and tokenizer."""
        return folder

    @classmethod
    def derived_config(cls, folder: Path) -> dict[str, Any] | None:
        """Returns a transformers config built from the checkpoint, if its trainer saves no config.json. Else None."""
        return None

    def fingerprint(self) -> str:
        """Returns a hash that changes when the checkpoint's model files are rewritten. It is never cached."""
        return self.fingerprint_of(self.path)

    def reload(self) -> Self:
        """Returns a copy of this checkpoint object without its cached answers, so that it reads the folder again."""
        duplicate = copy.copy(self)
        for name in list(vars(duplicate)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(duplicate, name)
        return duplicate

    @cached_property
    def why_incomplete(self) -> str | None:
        """Why the checkpoint is incomplete, or None if the trainer has finished writing its weights."""
        try:
            return self._check_complete()
        except (InputError, TransientError, OSError) as error:
            return str(error)

    @cached_property
    def why_state_is_not_whole(self) -> str | None:
        """Why the checkpoint's weights or some rank's training state are missing or cut short, or None if none is."""
        try:
            return self._check_resumable() or self.why_incomplete
        except (InputError, TransientError, OSError) as error:
            return str(error)

    @property
    def why_not_resumable(self) -> str | None:
        """Why training cannot resume from this checkpoint, or None if it can.

        The weights and the training state must be completely written, and a sample of the weights must be finite. Only
        `why_diverged` reads every value.
        """
        return self.why_state_is_not_whole or _why_diverged(self.glance.not_finite)

    def why_diverged(self) -> str | None:
        """Reads all the checkpoint's weights, and returns a message naming a tensor with NaN or infinity, or None."""
        return _why_diverged(find_divergence(self._tensors(self.path)))

    @cached_property
    def contents(self) -> dict[str, os.stat_result]:
        """The `stat` of each file and symlink in the checkpoint, by relative name, except regraft's own files."""
        found: dict[str, os.stat_result] = {}
        _scan(self.path, "", found)
        return found

    @cached_property
    def own_files(self) -> dict[str, os.stat_result]:
        """The `stat` of each file that the trainer is known to write in a checkpoint. No other file is ever deleted."""
        return {name: status for name, status in self.contents.items() if self._owns(name)}

    @cached_property
    def gathered_files(self) -> list[str]:
        """The files that hold the whole model's weights, as opposed to one rank's shards."""
        return weight_files(self.path)

    @cached_property
    def weight_files(self) -> list[str]:
        """All files that hold the model's values, in any form. ZeRO's optimizer shards are among them."""
        shards = (
            name for name in self.own_files if name.endswith(("_states.pt", ".distcp", dcp.METADATA, "_fsdp.bin"))
        )
        named = {*self.gathered_files, *shards} - {*self.optimizer_files}
        return sorted(named & self.contents.keys())

    @property
    def optimizer_files(self) -> list[str]:
        """The files that hold the optimizer's state and nothing else."""
        return list(filter(_OPTIMIZER_ALONE.fullmatch, self.own_files))

    @property
    def written_ns(self) -> int:
        """The time at which the checkpoint was saved, in nanoseconds, from its files' modification times.

        It is the earlier of the newest weight file's time and the newest other file's time. A save writes both kinds of
        file, so a later edit to only one kind does not move this time.
        """
        times = {name: status.st_mtime_ns for name, status in self.own_files.items()}
        weights = [self.contents[name].st_mtime_ns for name in self.weight_files]
        others = [times[name] for name in times.keys() - {*self.weight_files}]
        return min((max(group) for group in (weights, others) if group), default=0)

    @property
    def files(self) -> list[str]:
        """The names of all files that a copy of the checkpoint, such as a backup, must have.

        They include files that a trainer's callback saved, and the files in folders that symlinks point to.
        """
        links = [self.folder / name for name, status in self.contents.items() if stat.S_ISLNK(status.st_mode)]
        behind = [str(path.relative_to(self.folder)) for link in links for path in link.rglob("*")]
        return [name for name in (*self.contents, *behind) if (self.folder / name).is_file()]

    @property
    def size(self) -> int:
        return sum(status.st_size for status in self.own_files.values())

    @property
    def pointers(self) -> dict[str, str]:
        """The text of each file in the run's folder that must name this checkpoint for a trainer to resume it."""
        return {}

    @property
    def value_count(self) -> int:
        return self.glance.values

    @cached_property
    def glance(self) -> Glance:
        changes = [(name, status.st_size, status.st_ctime_ns) for name, status in self.contents.items()]
        return _glance(self._tensors, self.path, self.fingerprint(), hash(frozenset(changes)))

    @property
    def last_change(self) -> float:
        return max((status.st_mtime for status in self.contents.values()), default=0.0)

    @property
    def is_end_of_run(self) -> bool | None:
        """Whether this checkpoint is of the run's last training step, or None if its files do not say."""
        return None

    @property
    def ended_by_choice(self) -> bool:
        """True if training may have ended here on purpose, before its last step, as with early stopping."""
        return False

    @property
    def needed_by_trainer(self) -> str | None:
        """The name of the run's best checkpoint so far, if the trainer might load that one when training ends."""
        return None

    def scores(self, metric: str) -> dict[int, float]:
        """Returns the run's history of a metric up to this checkpoint, by step."""
        return {}

    def own_score(self, metric: str) -> float | None:
        """Returns a metric's value at this checkpoint, for a trainer that saves no history of metrics. Else None."""
        return None

    def trainer_setting(self, name: str) -> Any:
        """Returns one of the trainer's arguments as saved in the checkpoint, or None if the checkpoint lacks it."""
        return None

    @property
    def process_count(self) -> int | None:
        """How many ranks wrote the checkpoint, or None if the layout does not say."""
        return None

    @property
    def is_sharded_by_zero(self) -> bool:
        return False

    @classmethod
    def _tensors(cls, folder: Path) -> dict[str, Tensor]:
        return cls.open(folder).tensors

    def _check_weights(self) -> str | None:
        return None if self.value_count else "its weights are empty"

    def _check_optimizer(self, gathered: str) -> str | None:
        """Returns why the optimizer's state is not whole, or None.

        The state is in ZeRO's shards, in a distributed checkpoint of its own, or else in the file `gathered`.
        """
        if shards := zero.shard_folder(self.path):
            zero.read_zero(shards)
        elif chunks := next(
            (path for name in ("optimizer_0", "optimizer") if (path := self.path / name).is_dir()), None
        ):
            dcp.read_dcp(chunks)
        else:
            return self._check_torch_files(gathered)
        return None

    def _check_torch_files(self, *names: str) -> str | None:
        for name in names:
            if name not in self.contents:
                return f"{name} is missing"
            if not is_whole_torch_file(SourceFile(self.folder / name)):
                return f"{name} is not whole"
        return None

    @abstractmethod
    def _check_complete(self) -> str | None:
        """Returns why the weights are not completely written, or None."""

    @abstractmethod
    def _check_resumable(self) -> str | None:
        """Returns why the training state is not completely written, or None."""

    def _owns(self, name: str) -> bool:
        """True if the file `name` is the trainer's, so that clean-up may delete it."""
        if name in self.gathered_files:  # A file that a hand-written loop named itself may hold more than the model.
            return self.gathered_files[0].startswith(WEIGHT_FILES)
        if name == ADAPTER_CONFIG:
            return any(file.startswith("adapter_") for file in self.gathered_files)
        if _ZERO_SHARD.fullmatch(Path(name).name):  # Shards under another ZeRO tag belong to another save.
            return (self.path / name).parent == self._zero_folder
        return name in SETTINGS_FILES or is_training_file(name)

    @cached_property
    def _zero_folder(self) -> Path | None:
        return zero.shard_folder(self.path)


@lru_cache(maxsize=4096)
def _glance(tensors_in: Callable[[Path], dict[str, Tensor]], folder: Path, *version: object) -> Glance:
    """Returns how many values a checkpoint has, how many are fp32, and whether a small sample has NaN or infinity.

    The result is cached by `version`, because a process that watches a run looks at each ungrafted checkpoint again and
    again, and a weight file's header can take a second to parse.
    """
    tensors = tensors_in(folder)
    wide = sum(tensor.count for tensor in tensors.values() if tensor.dtype == F32)
    return Glance(sum(tensor.count for tensor in tensors.values()), wide, glance_for_divergence(tensors))


def _why_diverged(tensor: str | None) -> str | None:
    return tensor and f"its {tensor} holds NaN or infinity"


def _scan(folder: Path, prefix: str, found: dict[str, os.stat_result]) -> None:
    try:
        entries = list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        if is_graft_or_its_sibling(entry.name):
            continue
        try:
            if entry.is_dir(follow_symlinks=False):
                _scan(Path(entry.path), f"{prefix}{entry.name}/", found)
            else:
                found[prefix + entry.name] = entry.stat(follow_symlinks=False)
        except FileNotFoundError:  # The trainer has just removed a temporary file.
            continue

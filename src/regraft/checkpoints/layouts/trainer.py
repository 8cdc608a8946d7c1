"""Reads `checkpoint-N` folders, which transformers' Trainer writes under their final name, trainer_state.json last."""

import math
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.weights.pickles import Inert, read_torch_file
from regraft.checkpoints.weights.tensors import SourceFile
from regraft.core.errors import InputError
from regraft.core.storage import read_json

STATE = "trainer_state.json"
ARGUMENTS = "training_args.bin"
_UNFINISHED_MARK = "checkpoint-is-incomplete.txt"
_RANDOM_STATE = re.compile(r"rng_state_\d+\.pth")
_ZERO_OPTIMIZER = re.compile(r"global_step\d+/\w*zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")


class TrainerCheckpoint(Checkpoint):
    end_markers = (STATE,)

    @classmethod
    def detect(cls, folder: Path) -> bool:
        return (folder / STATE).exists() or (folder / ARGUMENTS).exists()

    @cached_property
    def state(self) -> dict[str, Any]:
        return read_json(self.path / STATE)

    @cached_property
    def process_count(self) -> int:
        recorded = _attribute(self.trainer_setting("distributed_state"), "num_processes")
        ranks = [name for name in self.contents if _RANDOM_STATE.fullmatch(name)]
        return recorded if isinstance(recorded, int) else max(len(ranks), len(self._zero_shards), 2 if ranks else 1)

    @property
    def is_sharded_by_zero(self) -> bool:
        return bool(self._zero_shards)

    @property
    def is_end_of_run(self) -> bool | None:
        step, last = self.state.get("global_step"), self.state.get("max_steps")
        return step >= last if isinstance(step, int) and isinstance(last, int) and last > 0 else None

    @property
    def ended_by_choice(self) -> bool:
        return "EarlyStoppingCallback" in (self.state.get("stateful_callbacks") or {})

    @property
    def needed_by_trainer(self) -> str | None:
        best = self.state.get("best_model_checkpoint")
        if not isinstance(best, str) or (
            self.is_end_of_run and self.trainer_setting("load_best_model_at_end") is False
        ):
            return None
        return Path(best).name

    def scores(self, metric: str) -> dict[int, float]:
        history = self.state.get("log_history")
        entries = [entry for entry in history if isinstance(entry, dict)] if isinstance(history, list) else []
        found = {entry.get("step"): entry[metric] for entry in entries if isinstance(entry.get(metric), int | float)}
        return {step: score for step, score in found.items() if isinstance(step, int) and math.isfinite(score)}

    def trainer_setting(self, name: str) -> Any:
        return _attribute(self._arguments, name)

    @cached_property
    def _arguments(self) -> Any:
        try:
            return read_torch_file(SourceFile(self.path / ARGUMENTS), stand_ins=True)
        except (InputError, OSError):
            return None

    @cached_property
    def _zero_shards(self) -> list[str]:
        return [name for name in self.contents if _ZERO_OPTIMIZER.fullmatch(name)]

    def _check_complete(self) -> str | None:
        if (self.path / _UNFINISHED_MARK).exists():
            return f"it holds {_UNFINISHED_MARK}"
        if not (self.path / STATE).exists():
            return f"it has no {STATE}, which the trainer writes last"
        if self.step is not None and self.state.get("global_step") != self.step:
            return f"its {STATE} is for step {self.state.get('global_step')}"
        return self._check_weights()

    def _check_resumable(self) -> str | None:
        if self.step is None:
            return "its name has no step"
        if self.is_sharded_by_zero and "latest" not in self.contents:
            return "DeepSpeed's file latest is missing"
        if problem := self._check_optimizer("optimizer.bin" if "optimizer.bin" in self.contents else "optimizer.pt"):
            return problem
        if problem := None if self.is_sharded_by_zero else self._check_torch_files("scheduler.pt"):
            return problem
        # Rank 0 writes trainer_state.json without waiting for the others' files.
        ranks = [""] if self.process_count == 1 else [f"_{rank}" for rank in range(self.process_count)]
        return self._check_torch_files(*(f"rng_state{rank}.pth" for rank in ranks))


def _attribute(stand_in: Any, name: str) -> Any:
    return stand_in.state.get(name) if isinstance(stand_in, Inert) and isinstance(stand_in.state, dict) else None

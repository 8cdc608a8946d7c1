"""The class that a training loop calls to save and load. Under DDP, every rank calls it, and rank 0 writes."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from regraft.checkpoints.layouts.trainer import STATE
from regraft.core.errors import InputError, RegraftError, UsageError, explaining_os_errors
from regraft.core.storage import read_json
from regraft.train.checkpointing import ranks, states
from regraft.train.checkpointing.background import BackgroundSave
from regraft.train.checkpointing.choosing import best_loss, choose
from regraft.train.checkpointing.loading import fit, read_state, unwrapped
from regraft.train.checkpointing.pruning import Pruner
from regraft.train.checkpointing.saving import Save, write_save

_SCORES = ("train_loss", "val_loss", "train_acc", "val_acc")

log = logging.getLogger(__name__)

PathName = str | os.PathLike[str]


class Checkpointing:
    """Saves and loads a loop's checkpoints. If a method fails, it raises RegraftError on every rank.

    `retention` takes the keys of a config's `retention` section. Without it, nothing is deleted. With `background`, a
    save blocks the loop only while it copies to host memory, and the next call raises if that save failed.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        checkpoint_dir: PathName,
        optimizer: Any = None,
        scheduler: Any = None,
        scaler: Any = None,
        map_device: Any = "cpu",
        *,
        retention: Mapping[str, Any] | None = None,
        background: bool = False,
    ) -> None:
        self.model, self.checkpoint_dir, self.map_device = model, checkpoint_dir, map_device
        self.optimizer, self.scheduler, self.scaler = optimizer, scheduler, scaler
        self.epoch = self.step = self.tokens_trained = 0
        self.train_loss: float | None = None
        self.train_acc: float | None = None
        self.val_acc: float | None = None
        self.val_loss = math.inf
        self._root = Path(checkpoint_dir).expanduser().absolute()
        self._background, self._pruner = background, None if retention is None else Pruner(self._root, retention)
        self._saving: BackgroundSave | None = None
        self._chosen: dict[str, Path | None] = {}  # Remembered, so that weights and optimizer come from one folder.
        with explaining_os_errors(self._root):
            self._root.mkdir(parents=True, exist_ok=True)
            self.best_val_loss = best_loss(self._root)

    def save_checkpoint(
        self,
        epoch: int,
        step: int | None = None,
        train_loss: float | None = None,
        val_loss: float | None = None,
        tokens_trained: int | None = None,
        val_acc: float | None = None,
        train_acc: float | None = None,
    ) -> None:
        """Saves the model and the training state as a `recent_…` checkpoint.

        It also saves an `epoch` checkpoint if `step` is None, and a `best` checkpoint if `val_loss` has improved.
        """
        self.wait()
        self._chosen.clear()
        self.epoch, self.step = int(epoch), int(step or 0)
        self.tokens_trained = int(self.tokens_trained if tokens_trained is None else tokens_trained)
        for name, value in zip(_SCORES, (train_loss, val_loss, train_acc, val_acc), strict=True):
            if (value := getattr(self, name) if value is None else value) is not None:
                setattr(self, name, float(value.detach() if isinstance(value, torch.Tensor) else value))
        is_best = self.val_loss < self.best_val_loss
        kinds = ["recent"]
        if step is None:
            kinds.append("epoch")
        if is_best:
            kinds.append("best")
        ranks.on_first(partial(self._save, kinds, ranks.on_all(states.random_state)))
        self.best_val_loss = self.val_loss if is_best else self.best_val_loss

    def wait(self) -> None:
        """Waits until the checkpoint being saved in the background is on the disk. Raises if that save failed."""
        if not self._background:
            return
        saving, self._saving = self._saving, None
        try:
            ranks.on_all(saving.finish if saving else lambda: None)
        except Exception:
            self.best_val_loss = best_loss(self._root)
            raise

    def load_model_states(self, checkpoint_type: str = "recent") -> str | None:
        """Loads the model's weights, and returns the checkpoint's folder, or None on a first run.

        `checkpoint_type` is `recent`, `best`, `epoch_NNN` or a folder's name.
        """
        if folder := self._choose(checkpoint_type):
            ranks.on_all(lambda: self.load_only_model_weights(folder, strict=True, verbose=False) and None)
        return str(folder) if folder else None

    def load_training_states(self, checkpoint_type: str = "recent") -> str | None:
        """Loads the epoch, the step and the scores, and returns the checkpoint's folder, or None on a first run.

        From a recent checkpoint, it also loads the optimizer, the scheduler, the scaler and the random state.
        """
        if folder := self._choose(checkpoint_type):
            ranks.on_all(partial(self._load_training, folder))
        return str(folder) if folder else None

    def load_only_model_weights(
        self,
        checkpoint_path: PathName,
        model: torch.nn.Module | None = None,
        device: Any = None,
        map_location: Any = "cpu",
        save_filtered_to: PathName | None = None,
        strict: bool = False,
        verbose: bool = True,
        allow_unsafe_fallback: bool = False,
        allow_continue_on_failure: bool = False,
    ) -> dict[str, Any]:
        """Loads the tensors that match the model by name and shape, and returns what did and did not match.

        With `strict`, nothing is loaded unless every tensor matches.
        """
        path, model = Path(checkpoint_path).expanduser(), unwrapped(self.model if model is None else model)
        try:
            with explaining_os_errors(path):
                found = fit(read_state(path, allow_unsafe=allow_unsafe_fallback), model)
            if not found.matched or (strict and found.flaws):
                raise InputError(f"{path}: does not fit the model ({found.flaws}). Is it another model's checkpoint?")
        except RegraftError as error:
            if not allow_continue_on_failure:
                raise
            log.error("nothing was loaded: %s", error)
            return {
                "error": str(error),
                "matched": 0,
                "total_target": len(model.state_dict()),
                "size_mismatch": [],
                "missing": list(model.state_dict()),
            }
        matched = {name: tensor.to(map_location or "cpu") for name, tensor in found.matched.items()}
        message = model.load_state_dict(matched, strict=False)
        if device is not None:
            model.to(device)
        if save_filtered_to and ranks.rank() == 0:
            _save_filtered(matched, Path(save_filtered_to))
        if found.flaws:
            log.warning("%s: loaded only %d of %d tensors (%s)", path, len(matched), found.total, found.flaws)
        elif verbose:
            log.info("%s: loaded all %d tensors", path, found.total)
        counts = {"matched": len(matched), "total_target": found.total}
        return counts | {"size_mismatch": found.size_mismatch, "missing": found.missing, "load_msg": message}

    def _parts(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "scheduler": self.scheduler, "scaler": self.scaler}

    def _save(self, kinds: list[str], random_states: list[dict[str, Any]]) -> None:
        model = unwrapped(self.model)
        weights = model.state_dict()
        if any(hasattr(tensor, "full_tensor") or hasattr(tensor, "ds_id") for tensor in model.parameters()):
            raise UsageError(
                "the model is sharded, so rank 0 has only a part of its weights. "
                "Save the model with dcp.save, or with DeepSpeed."
            )
        progress = {name: getattr(self, name) for name in ("epoch", "step", "tokens_trained", *_SCORES)}
        progress = {name: None if value == math.inf else value for name, value in progress.items()}
        training = {name: None if part is None else part.state_dict() for name, part in self._parts().items()}
        save = Save(kinds, model, weights, training, random_states, progress)
        if self._background:
            save = replace(save, weights=states.on_host(weights, {}), training=states.on_host(training, {}))
            self._saving = BackgroundSave(partial(self._write, save))
        else:
            self._write(save)

    def _write(self, save: Save) -> None:
        write_save(self._root, save)
        if self._pruner:
            self._pruner.prune()

    def _choose(self, wanted: str) -> Path | None:
        self.wait()
        if not self._chosen.get(wanted):
            self._chosen[wanted] = ranks.on_first(partial(choose, self._root, wanted))
        return self._chosen[wanted]

    def _load_training(self, folder: Path) -> None:
        with explaining_os_errors(folder):
            progress = read_json(folder / STATE)
            wanted = {name: part for name, part in self._parts().items() if part is not None}
            if (path := folder / "optimizer.pt").exists():
                saved = states.load_state(path, self.map_device)
                for name, part in wanted.items():
                    try:
                        part.load_state_dict(saved[name])
                    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
                        raise InputError(
                            f"{path}: has no {name} that fits the loop's {name} ({error!r}). Is it from another run?"
                        ) from None
            elif wanted:
                log.warning("%s has no optimizer.pt, so the optimizer starts afresh", folder)
            if (path := folder / states.random_state_file(ranks.rank(), ranks.world_size())).exists():
                states.restore_random_state(states.load_state(path))
            elif (folder / "optimizer.pt").exists():
                log.warning("%s has no %s, so random numbers will differ from an unbroken run's", folder, path.name)
        for name in ("epoch", "step", "tokens_trained"):
            setattr(self, name, progress.get(name) or 0)
        for name in _SCORES:
            setattr(self, name, progress.get(name))
        self.val_loss = math.inf if self.val_loss is None else self.val_loss


def _save_filtered(weights: dict[str, torch.Tensor], path: Path) -> None:
    with explaining_os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".safetensors":
            save_file({name: tensor.contiguous().clone() for name, tensor in weights.items()}, path, {"format": "pt"})
        else:
            torch.save(weights, path)

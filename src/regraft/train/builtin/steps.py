"""What the built-in trainer does after each step: report progress, stop on NaN, and save when asked to stop."""

import os
import resource
import signal
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from torch.optim.lr_scheduler import LambdaLR
from transformers import PrinterCallback, Trainer, TrainerCallback

from regraft.core.errors import InputError
from regraft.core.formatting import size_text
from regraft.core.process.gloo import let_gloo_finish_at_exit
from regraft.train.builtin.loss import ChunkedLoss
from regraft.train.builtin.spec import ALREADY_FINISHED

_REPORT_SECONDS = 1.0
_TRIAL_TOKENS = 8


class _AlreadyFinishedError(Exception):
    pass


class _StepCallback(TrainerCallback):  # type: ignore[misc]
    """The callback that prints progress, checks for NaN, and turns SIGTERM into a save at the end of the step."""

    def __init__(self, tokens_a_step: float) -> None:
        self.loss: Any = 0.0  # The loss of the current step so far.
        self._tokens_a_step = tokens_a_step
        self._asked_to_stop = False
        self._reported = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, lr_scheduler: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:  # Trainer would train one more step.
            raise _AlreadyFinishedError
        if state.global_step:  # Trainer has just replaced today's intervals and learning rate by the checkpoint's.
            state.compute_steps(args, state.max_steps)
            _set_rate(getattr(lr_scheduler, "scheduler", lr_scheduler), args.learning_rate)
        # The handler is set only now. Before the first step there is nothing to save, so SIGTERM may simply end the
        # process.
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_asked_to_stop", True))
        if state.is_world_process_zero:
            print(f"world size {args.world_size}, starting from step {state.global_step}", flush=True)

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        # The ranks get the signal at different moments, and must stop at the same step.
        loss, asked = self._mean_over_ranks(args, self.loss, self._asked_to_stop)
        self.loss = 0.0
        is_last = state.global_step >= state.max_steps
        control.should_save |= bool(asked) or is_last
        control.should_training_stop |= bool(asked)
        trained = (weight for weight in model.parameters() if weight.requires_grad)
        broken = control.should_save and not all(bool(weight.isfinite().all()) for weight in trained)
        if not torch.tensor(loss).isfinite() or (control.should_save and self._mean_over_ranks(args, broken)[0]):
            raise InputError(
                f"the loss or the weights became NaN or infinite at step {state.global_step}. That step was not saved. "
                "Lower train.args.learning_rate, or use bf16 in place of fp16."
            )
        if state.is_world_process_zero and (control.should_save or time.monotonic() > self._reported + _REPORT_SECONDS):
            self._reported = time.monotonic()
            tokens = round(state.global_step * self._tokens_a_step)
            print(f"step {state.global_step}/{state.max_steps} loss {loss:.4f} tokens {tokens}", flush=True)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            gpu = "" if args.use_cpu else f", and {size_text(torch.cuda.max_memory_reserved())} on its GPU"
            print(f"peak memory of rank 0: {size_text(host)} on the host{gpu}", flush=True)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
        if state.is_world_process_zero:
            print(
                f"validation loss {metrics.get('eval_loss', float('nan')):.4f} at step {state.global_step}", flush=True
            )

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            print(f"saved checkpoint-{state.global_step}", flush=True)

    @staticmethod
    def _mean_over_ranks(args: Any, *values: Any) -> list[float]:
        joined = torch.stack([torch.as_tensor(value, device=args.device).float() for value in values])
        if distributed.is_initialized():
            distributed.all_reduce(joined)
        return [value / args.world_size for value in joined.tolist()]


def _set_rate(scheduler: Any, rate: float) -> None:
    """Gives a learning-rate scheduler that was loaded from a checkpoint the learning rate of the current config.

    If the rate is unchanged, the scheduler ends up with the values that were saved.
    """
    if isinstance(scheduler, LambdaLR):
        groups, scheduler.base_lrs = scheduler.optimizer.param_groups, [rate] * len(scheduler.base_lrs)
        for group, factor in zip(groups, scheduler.lr_lambdas, strict=True):
            group.update(initial_lr=rate, lr=rate * factor(scheduler.last_epoch))
        scheduler._last_lr = [group["lr"] for group in groups]
    elif getattr(scheduler, "base_lrs", [rate])[0] != rate:
        raise InputError(
            "train.args.learning_rate has changed, and this scheduler cannot resume with another rate. "
            "Put the earlier value back in train.args.learning_rate."
        )


class SupervisedTrainer(Trainer):  # type: ignore[misc]
    """transformers' Trainer, with regraft's loss, progress lines, NaN check and save on SIGTERM."""

    def train_supervised(self, resume: str | None, tokens_a_step: float, balancer: Any) -> None:
        self._step_callback = _StepCallback(tokens_a_step)
        self._loss, self._is_loss_chunked = ChunkedLoss(self.model), False if self.label_smoother else None
        self.remove_callback(PrinterCallback)
        self.add_callback(self._step_callback)
        self.add_callback(balancer)
        # Under ZeRO, Trainer treats this path as a glob. The trainer runs in ROOT, so a relative path avoids any folder
        # name such as `exp[1]`.
        relative = resume and os.path.relpath(Path(resume).parent.resolve() / Path(resume).name)
        try:
            self.train(resume_from_checkpoint=relative)
        except _AlreadyFinishedError:
            print(f"{ALREADY_FINISHED}{resume}", flush=True)
        if distributed.is_initialized():
            let_gloo_finish_at_exit()
            distributed.barrier()
            distributed.destroy_process_group()

    def compute_loss(self, model: Any, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        # With a cache, transformers ignores where packed documents start.
        inputs = inputs | {"use_cache": False} if "position_ids" in inputs else inputs
        if self._is_loss_chunked is None:  # Under ZeRO-3, the model cannot be run any earlier than this.
            self._is_loss_chunked = self._can_chunk_loss(model, inputs["input_ids"][:1, :_TRIAL_TOKENS])
        with self._loss.of(inputs["labels"]) if self._is_loss_chunked else nullcontext():
            return super().compute_loss(model, inputs, *arguments, **options)

    def _can_chunk_loss(self, model: Any, tokens: Any) -> bool:
        was_training = model.training
        model.eval()  # Dropout would draw random numbers, and a resumed run would then differ.
        can = self._loss.is_the_models_own(lambda: model(input_ids=tokens, labels=tokens, use_cache=False))
        model.train(was_training)
        return can

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        loss = super().training_step(*arguments, **options)
        self._step_callback.loss = self._step_callback.loss + loss.detach()
        return loss

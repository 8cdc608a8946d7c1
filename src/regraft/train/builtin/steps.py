"""What happens at each step boundary: report progress, stop on NaN, and save when asked to stop."""

import os
import resource
import signal
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from torch.optim.lr_scheduler import LambdaLR
from transformers import PrinterCallback, Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from regraft.core.errors import InputError
from regraft.core.formatting import size_text
from regraft.core.process.gloo import let_gloo_finish_at_exit
from regraft.train.builtin.spec import ALREADY_FINISHED

_REPORT_SECONDS = 1.0


class _AlreadyFinishedError(Exception):
    pass


class _Boundary(TrainerCallback):  # type: ignore[misc]
    def __init__(self, tokens_a_step: float) -> None:
        self.loss: Any = 0.0  # Of the step so far.
        self._tokens_a_step = tokens_a_step
        self._asked_to_stop = False
        self._reported = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, lr_scheduler: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:  # Trainer would train one more step.
            raise _AlreadyFinishedError
        if state.global_step:  # It has just loaded the checkpoint's intervals and rate over today's.
            state.compute_steps(args, state.max_steps)
            _set_rate(getattr(lr_scheduler, "scheduler", lr_scheduler), args.learning_rate)
        # Only from here on: before the first step there is nothing to save, and SIGTERM may simply end the process.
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
        broken = control.should_save and not all(bool(weight.isfinite().all()) for weight in model.parameters())
        if not torch.tensor(loss).isfinite() or (control.should_save and self._mean_over_ranks(args, broken)[0]):
            raise InputError(
                f"the loss or the weights became NaN or infinite at step {state.global_step}. Nothing was saved "
                "from it. Lower the learning rate, or use bf16 in place of fp16."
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
    """Where nothing has changed, this gives the very values that were saved."""
    if isinstance(scheduler, LambdaLR):
        groups, scheduler.base_lrs = scheduler.optimizer.param_groups, [rate] * len(scheduler.base_lrs)
        for group, factor in zip(groups, scheduler.lr_lambdas, strict=True):
            group.update(initial_lr=rate, lr=rate * factor(scheduler.last_epoch))
        scheduler._last_lr = [group["lr"] for group in groups]
    elif getattr(scheduler, "base_lrs", [rate])[0] != rate:
        raise InputError("train.args.learning_rate has changed, which this scheduler cannot resume with. Put it back.")


class DataOrder2(TrainerCallback, ExportableState):  # type: ignore[misc]
    """Its name, in each trainer_state.json, tells a resumed run which order of the data it has been trained on."""

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {}}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Trainer saves only into entries that its state has, and another trainer's checkpoint has none for this."""
        state.stateful_callbacks.setdefault(type(self).__name__, self.state())


class SupervisedTrainer(Trainer):  # type: ignore[misc]
    def train_supervised(self, resume: str | None, tokens_a_step: float, balancer: Any) -> None:
        self._boundary = _Boundary(tokens_a_step)
        self.remove_callback(PrinterCallback)
        self.add_callback(self._boundary)
        self.add_callback(balancer)
        # Under ZeRO, Trainer takes this path for a glob. From ROOT, where we run, it holds no name such as `exp[1]`.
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
        return super().compute_loss(model, inputs, *arguments, **options)

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        loss = super().training_step(*arguments, **options)
        self._boundary.loss = self._boundary.loss + loss.detach()
        return loss

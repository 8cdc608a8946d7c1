"""Balances experts without an auxiliary loss, as DeepSeek-V3 does. transformers has the bias, but never moves it."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from transformers import TrainerCallback

from regraft.core.errors import InputError
from regraft.graft.precision import ROUTER_BIASES


class RouterBalancer(TrainerCallback):  # type: ignore[misc]
    """After each step, a busy expert's bias goes down by `rate`, and an idle one's up."""

    def __init__(self, model: Any, rate: float) -> None:
        self._rate = rate
        self.routers: dict[str, tuple[Any, str]] = {}  # By layer: the module that has the bias, and its name there.
        self._tokens: dict[str, torch.Tensor] = {}  # For each expert, in this step.
        self._since_report: dict[str, torch.Tensor] = {}
        for name, block in model.named_modules():
            holders = ((each, key) for each in block.modules() for key in ROUTER_BIASES if hasattr(each, key))
            if hasattr(block, "experts") and (router := next(holders, None)):
                if rate and hasattr(getattr(*router), "ds_id"):
                    raise InputError(f"ZeRO-3 shards the bias of {name}. Use ZeRO-2, or set train.router_bias_rate: 0.")
                self.routers[name] = router
                block.experts.register_forward_pre_hook(partial(self._count, name), with_kwargs=True)
                _keep_in_fp32(*router)

    def _count(self, name: str, experts: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if experts.training:
            tensors = (each for each in (*arguments, *options.values()) if isinstance(each, torch.Tensor))
            chosen, size = (
                next(each for each in tensors if not each.is_floating_point()),
                getattr(*self.routers[name]).numel(),
            )
            self._tokens[name] = self._tokens.get(name, 0) + chosen.flatten().bincount(minlength=size)[:size]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for name, tokens in sorted(self._tokens.items()):
            if distributed.is_initialized():
                distributed.all_reduce(tokens)
            bias = getattr(*self.routers[name]).data
            bias += self._rate * (tokens.sum() - tokens * len(tokens)).sign().view_as(bias)
            self._since_report[name] = self._since_report.get(name, 0) + tokens
        self._tokens = {}
        if (control.should_log or control.should_save) and self._since_report:
            if state.is_world_process_zero:
                self._report(Path(args.output_dir, "logs", "expert_load.jsonl"), state.global_step)
            self._since_report = {}

    def _report(self, path: Path, step: int) -> None:
        shares = {name: (tokens / tokens.sum()).tolist() for name, tokens in self._since_report.items()}
        busiest = max(max(each) * len(each) for each in shares.values())
        print(f"expert load: the busiest has {busiest:.2f} times its share", flush=True)
        path.parent.mkdir(exist_ok=True)
        with path.open("a") as file:
            rounded = {name: [round(share, 5) for share in each] for name, each in shares.items()}
            print(json.dumps({"step": step, "busiest": busiest, "shares": rounded}), file=file)


def _keep_in_fp32(module: Any, key: str) -> None:
    """DeepSpeed casts the whole model to 16 bits, in which a step of 1e-3 is soon lost."""
    apply = module._apply

    def apply_but_keep(*arguments: Any, **options: Any) -> Any:
        before = getattr(module, key).data
        result = apply(*arguments, **options)
        getattr(module, key).data = before.to(getattr(module, key).device, torch.float32)
        return result

    module._apply = apply_but_keep

"""Balances the load of a mixture of experts without an auxiliary loss, as DeepSeek-V3 does.

This is done by moving a bias in each router. transformers' models have that bias, but never update it.
"""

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
    """After each step, lowers the router's bias for each busy expert by `rate`, and raises it for each idle one."""

    def __init__(self, model: Any, rate: float) -> None:
        self._rate = rate
        # By layer: the module that holds the bias, and the bias's name in it.
        self.routers: dict[str, tuple[Any, str]] = {}
        self._tokens: dict[str, torch.Tensor] = {}  # By layer: how many tokens each expert got in this step.
        self._since_report: dict[str, torch.Tensor] = {}
        for name, block in model.named_modules():
            holders = ((module, key) for module in block.modules() for key in ROUTER_BIASES if hasattr(module, key))
            if hasattr(block, "experts") and (router := next(holders, None)):
                if rate and hasattr(getattr(*router), "ds_id"):
                    raise InputError(f"ZeRO-3 shards the bias of {name}. Use ZeRO-2, or set train.router_bias_rate: 0.")
                self.routers[name] = router
                block.experts.register_forward_pre_hook(partial(self._count, name), with_kwargs=True)
                _keep_in_fp32(*router)

    def _count(self, name: str, experts: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if experts.training:
            tensors = (value for value in (*arguments, *options.values()) if isinstance(value, torch.Tensor))
            chosen, size = (
                next(value for value in tensors if not value.is_floating_point()),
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
        busiest = max(max(layer) * len(layer) for layer in shares.values())
        print(f"expert load: the busiest expert has {busiest:.2f} times its share", flush=True)
        path.parent.mkdir(exist_ok=True)
        with path.open("a") as file:
            rounded = {name: [round(share, 5) for share in layer] for name, layer in shares.items()}
            print(json.dumps({"step": step, "busiest": busiest, "shares": rounded}), file=file)


def _keep_in_fp32(module: Any, key: str) -> None:
    """Keeps a tensor in fp32 when DeepSpeed casts the model to 16 bits, in which an update of 1e-3 is soon lost."""
    apply = module._apply

    def apply_but_keep(*arguments: Any, **options: Any) -> Any:
        before = getattr(module, key).data
        result = apply(*arguments, **options)
        getattr(module, key).data = before.to(getattr(module, key).device, torch.float32)
        return result

    module._apply = apply_but_keep

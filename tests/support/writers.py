"""`torchrun writers.py FAMILY…`: trains each base a little, and saves it with every layout's real writer.

Beside each run's folder, rank 0 leaves what the vendor's own converter makes of it.
"""

import os
import sys
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as distributed
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_state_dict
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from transformers import AutoModelForCausalLM

from regraft.core.process.gloo import let_gloo_finish_at_exit


def loss_of(model):
    tokens = torch.arange(8)[None] + distributed.get_rank()
    return model(input_ids=tokens, labels=tokens).loss


def converted(out, name, convert):
    distributed.barrier()
    if distributed.get_rank() == 0:
        (out / f"{name}-converted").mkdir()
        convert(out / f"{name}-converted")


def zero(base, out, stage, steps=(1, 2), freeze=True):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.model.norm.weight.requires_grad_(not freeze)
    groups = [
        [each for each in model.parameters() if each.requires_grad and (each.ndim > 1) == wide] for wide in (1, 0)
    ]
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, **({"sub_group_size": 3000} if stage == 3 and freeze else {})},
    }
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], lr=1e-4)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    for step in steps:
        engine.backward(loss_of(engine))
        engine.step()
        # Stage 2 as DeepSpeed's own examples save it, and stage 3 as trainers do.
        folder = out / "zero2" if stage == 2 else out / f"zero3/checkpoint-{step}"
        engine.save_checkpoint(folder, f"global_step{step}")
    return folder


def fsdp(base, out):
    model = AutoModelForCausalLM.from_pretrained(base)
    by_columns = {id(each) for name, each in model.named_parameters() if "o_proj" in name}
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    fully_shard(model, mesh=mesh, shard_placement_fn=lambda each: Shard(1) if id(each) in by_columns else None)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step in (1, 2):
        loss_of(model).backward()
        optimizer.step()
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"app": {"model": weights, "optim": moments, "step": step}}, checkpoint_id=out / f"dcp/step-{step}")
    converted(out, "dcp", lambda folder: dcp_to_torch_save(out / "dcp/step-2", folder / "model.pt"))


def save_state(base, out):
    accelerator, model = Accelerator(cpu=True), AutoModelForCausalLM.from_pretrained(base)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))
    for step in (1, 2):
        accelerator.backward(loss_of(model))
        optimizer.step()
        accelerator.save_state(out / f"accelerate/checkpoint_{step}")
    converted(out, "accelerate", accelerator.unwrap_model(model).save_pretrained)


def start():
    for name in deepspeed.ops.__compatible_ops__:  # This one would take minutes to compile.
        deepspeed.ops.__compatible_ops__[name] &= "shm" not in name
    deepspeed.init_distributed("gloo")
    let_gloo_finish_at_exit()


if __name__ == "__main__":
    start()
    for family in map(Path, sys.argv[1:]):
        save_state(family / "base", family)
        fsdp(family / "base", family)
        for stage in (2, 3):
            saved = zero(family / "base", family, stage)
            converted(family, f"zero{stage}", lambda to, at=saved: convert_zero_checkpoint_to_state_dict(at, to))
    distributed.destroy_process_group()

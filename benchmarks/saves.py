"""Saves one model in each other trainer's layout: `torchrun --nproc_per_node=2 -m benchmarks.saves MODEL OUT`."""

import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as distributed
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from regraft.core.process.gloo import let_gloo_finish_at_exit
from tests.support.trainers import titans_names


def main(source, out):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    mesh, rank = init_device_mesh("cpu", (2,)), distributed.get_rank()

    def sharded(state):
        return {name: distribute_tensor(each, mesh, [Shard(0)]) for name, each in state.items()}

    dcp.save(sharded(titans_names(model)), checkpoint_id=out / "torchtitan/step-1")
    (actor := out / "verl/global_step_1/actor").mkdir(parents=True, exist_ok=True)
    torch.save(sharded(model.state_dict()), actor / f"model_world_size_2_rank_{rank}.pt")
    if rank == 0:
        shutil.copytree(source, actor / "huggingface", ignore=shutil.ignore_patterns("*.safetensors"))
        (out / "lightning").mkdir()
        state = {f"model.{name}": each for name, each in model.state_dict().items()}
        torch.save({"state_dict": state, "global_step": 1}, out / "lightning/epoch=0-step=1.ckpt")
        shutil.copytree(actor / "huggingface", epoch := out / "torchtune/epoch_1")
        model.save_pretrained(epoch, max_shard_size="500MB")
        torch.save({"epochs_run": 1}, epoch / "recipe_state.pt")


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    let_gloo_finish_at_exit()
    main(*map(Path, sys.argv[1:]))
    distributed.destroy_process_group()

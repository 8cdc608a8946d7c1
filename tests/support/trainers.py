"""Other trainers' folders. `torchrun trainers.py FAMILY… [real]` writes each one's run into the first family's folder.

With `real`, the trainers' own saving code does it. Without, torch does it as their source has it.
The other families get only torchtitan's. Beside each run, NAME-N is the model of its save N, as transformers saves it.
"""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
import torch.distributed as distributed
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from regraft.core.process.gloo import let_gloo_finish_at_exit

STEPS = (1, 2)


def in_metas_order(matrix, head):
    return matrix.view(-1, 2, head // 2, matrix.shape[1]).transpose(1, 2).reshape(matrix.shape)


def titans_names(model):
    """As torchtitan had them before it fused any: `wq`, `w1`, `output`."""
    renamed = {}
    for name, tensor in model.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")) and model.config.model_type == "llama":
            tensor = in_metas_order(tensor, model.config.head_dim)
        for old, new in (
            *(("model.", ""), ("embed_tokens", "tok_embeddings"), ("lm_head", "output"), ("self_attn", "attention")),
            *(("input_layernorm", "attention_norm"), ("post_attention_layernorm", "ffn_norm"), ("mlp", "feed_forward")),
            *(("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")),
            *((f"{letter}_proj", f"w{letter}") for letter in "qkvo"),
        ):
            name = name.replace(old, new)
        renamed[name] = tensor.clone()
    return renamed


def saves(base, out, name):
    """Each step, with a model that has moved."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    for step in STEPS:
        torch.manual_seed(10 + step)  # Not the seed that moved the instruct model.
        with torch.no_grad():
            for weight in model.parameters():
                weight += 0.001 * torch.randn_like(weight)
        model.save_pretrained(out / f"{name}-{step}")
        yield step, model


def torchtitan(base, out, mesh, real):
    for step, model in saves(base, out, "torchtitan"):
        if real:
            _torchtitans_own(model, out, step, mesh)
            continue
        state = {name: distribute_tensor(each, mesh, [Shard(0)]) for name, each in titans_names(model).items()}
        rest = {"optimizer": {"state": {"norm.weight": {"step": torch.ones(())}}}, "train_state": {"step": step}}
        dcp.save(state | rest, checkpoint_id=out / f"torchtitan/step-{step}")


def _torchtitans_own(model, out, step, mesh):
    sys.modules["torchtitan.models.common.dist_moe.runtime"] = MagicMock()  # It needs a newer torch, and a GPU.
    from torchtitan.components.checkpointer.dcp import CheckpointManager
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models import llama3, qwen3
    from torchtitan.models.llama3.state_dict_adapter import Llama3StateDictAdapter
    from torchtitan.models.qwen3.state_dict_adapter import Qwen3StateDictAdapter

    is_llama = model.config.model_type == "llama"
    make = llama3.flavors._debugmodel if is_llama else qwen3.flavors._debugmodel_moe
    layers = qwen3.flavors._build_qwen3_moe_layers
    fewer = {"n_layers": 2, "moe_hidden_dim": 16, "num_experts": 8}  # Its smallest has 300 million values.
    with patch.object(qwen3.flavors, "_build_qwen3_moe_layers", lambda **sizes: layers(**sizes | fewer)):
        config = make("flex", seq_len=64, parallelism=ParallelismConfig())
    adapter, native = (Llama3StateDictAdapter if is_llama else Qwen3StateDictAdapter)(config, None), config.build()
    from safetensors.torch import load_file

    distributed.barrier()
    native.load_state_dict(adapter.from_hf(load_file(out / f"torchtitan-{step}/model.safetensors")), strict=False)
    fully_shard(native, mesh=mesh)

    class State:
        def state_dict(self):
            return {"step": torch.tensor(step)}

        def load_state_dict(self, state):
            raise NotImplementedError

    settings = CheckpointManager.Config(folder="torchtitan", interval=1, keep_latest_k=0)
    parts = {"optimizers": State(), "lr_schedulers": State(), "extra_states": {"train_state": State()}}
    CheckpointManager(settings, model_parts=[native], **parts, ema=None, sd_adapter=None, base_folder=str(out)).save(
        step
    )


def verl(base, out, mesh, real):
    rank, size = distributed.get_rank(), distributed.get_world_size()
    for step, trained in saves(base, out, "verl"):
        model = transformers.AutoModelForCausalLM.from_config(trained.config)
        model.load_state_dict(trained.state_dict())
        optimizer = torch.optim.AdamW(fully_shard(model, mesh=mesh).parameters())
        words, actor = transformers.AutoTokenizer.from_pretrained(base), out / f"verl/global_step_{step}/actor"
        if real:
            from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

            FSDPCheckpointManager(model, optimizer, processing_class=words).save_checkpoint(str(actor), None, step)
        else:
            actor.mkdir(parents=True, exist_ok=True)
            for kind, state in (("model", model.state_dict()), ("optim", optimizer.state_dict()), ("extra_state", {})):
                torch.save(state, actor / f"{kind}_world_size_{size}_rank_{rank}.pt")
            for each in (model.config, words) if rank == 0 else ():
                each.save_pretrained(actor / "huggingface")
            (actor / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": size}))
        distributed.barrier()
        if rank == 0:  # verl's trainer writes these two.
            torch.save({"position": step}, actor.parent / "data.pt")
            (out / "verl/latest_checkpointed_iteration.txt").write_text(str(step))


def lightning(base, out, real):
    (out / "lightning").mkdir()
    for step, model in saves(base, out, "lightning"):
        if real:
            _lightnings_own(model, out / "lightning", step)
            continue
        state = {f"model.{name}": each for name, each in model.state_dict().items()}
        rest = {"global_step": step, "optimizer_states": [{}], "hyper_parameters": SimpleNamespace(rate=1e-5)}
        torch.save({"epoch": 0, "state_dict": state} | rest, out / f"lightning/epoch=0-step={step}.ckpt")
        shutil.copy(out / f"lightning/epoch=0-step={step}.ckpt", out / "lightning/last.ckpt")


def _lightnings_own(model, folder, steps):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(input_ids=batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0)

    module, saver = Module(), lightning.pytorch.callbacks.ModelCheckpoint(folder, save_last=steps == STEPS[-1])
    module.model = model
    alone = [LightningEnvironment()]
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=[saver], plugins=alone)
    trainer.fit(module, torch.utils.data.DataLoader([torch.arange(8)] * steps))


def torchtune(base, out, real):
    """A LoRA recipe's: the merged weights, and the adapter beside them."""
    for step, model in saves(base, out, "torchtune"):
        folder = out / f"torchtune/epoch_{step}"
        module, width = "layers.0.{}.q_proj.lora_{}.weight", model.config.hidden_size
        factors = {"a": torch.ones(2, width), "b": torch.ones(width, 2)}
        settings = {"r": 2, "lora_alpha": 4, "target_modules": ["q_proj"], "peft_type": "LORA"}
        if real:
            from torchtune.training import FullModelHFCheckpointer

            transformers.AutoTokenizer.from_pretrained(base).save_pretrained(out / f"torchtune-{step}")
            saver = FullModelHFCheckpointer(
                str(out / f"torchtune-{step}"), ["model.safetensors"], "LLAMA3", str(out / "torchtune")
            )
            adapter = {module.format("attn", name): each for name, each in factors.items()}
            state = saver.load_checkpoint() | {"adapter": adapter, "adapter_config": settings, "optimizer": {}}
            saver.save_checkpoint(state, step, intermediate_checkpoint=True)
            continue
        from safetensors.torch import save_file

        model.save_pretrained(folder, max_shard_size="40KB")
        transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)
        adapter = {"base_model.model.model." + module.format("self_attn", n.upper()): t for n, t in factors.items()}
        torch.save(adapter, folder / "adapter_model.pt")
        save_file(adapter, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(settings))
        (out / "torchtune/recipe_state").mkdir(exist_ok=True)
        torch.save({"epochs_run": step}, out / "torchtune/recipe_state/recipe_state.pt")


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    let_gloo_finish_at_exit()
    is_real, ranks, leads = "real" in sys.argv, init_device_mesh("cpu", (2,)), distributed.get_rank() == 0
    families = [Path(each) for each in sys.argv[1:] if each != "real"]
    for family in families:
        torchtitan(family / "base", family, ranks, is_real)
    verl(families[0] / "base", families[0], ranks, is_real)
    distributed.destroy_process_group()
    for write in (lightning, torchtune) if leads else ():
        write(families[0] / "base", families[0], is_real)

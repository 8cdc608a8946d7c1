"""Writes a family of bf16 models with random weights: `python -m benchmarks.models NAME FOLDER [blend]`.

With `fp32` in place of `blend`, it adds an fp32 checkpoint to a family that is already in FOLDER.
"""

import json
import math
import random
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, Qwen3MoeConfig
from transformers.core_model_loading import revert_weight_conversion

from regraft.checkpoints.weights.dtypes import BF16, F32
from regraft.checkpoints.weights.header import encode_header
from regraft.checkpoints.weights.index import open_weights

COMMON = {"vocab_size": 32000, "tie_word_embeddings": False, "dtype": "bfloat16"}
ROLES = ("base", "checkpoint", "instruct", "residual")
BLEND_ROLES = ("checkpoint-2", "checkpoint-3", "safety", "safety-residual")


def llama(width, inner, layers):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return LlamaConfig(architectures=["LlamaForCausalLM"], num_key_value_heads=8, **sizes, **COMMON)


CONFIGS = {
    "0.7GB": llama(1024, 4096, 19),
    "1.9GB": llama(2048, 5632, 18),
    "7GB": llama(3072, 8192, 33),
    # 29,952 experts' matrices of 64 kB each, and 705 others.
    "30000-tensors": Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        hidden_size=256,
        moe_intermediate_size=128,
        num_experts=128,
        num_hidden_layers=78,
        num_attention_heads=4,
        num_key_value_heads=2,
        **COMMON,
    ),
}


def write_weights(folder, config, roles):
    """Tensor by tensor, from one pool of random numbers, so that a large family takes little memory and time."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    on_disk = revert_weight_conversion(model, model.state_dict())
    shapes = {name: tuple(on_disk[name].shape) for name in sorted(on_disk)}
    torch.manual_seed(0)
    pool, places = torch.randn(max(map(math.prod, shapes.values())) + 1_000_000), random.Random(0)

    def noise(shape, spread):
        return pool[places.randrange(1_000_000) :][: math.prod(shape)] * spread

    with ExitStack() as stack:
        files = {role: stack.enter_context((folder / role / "model.safetensors").open("wb")) for role in roles}
        for role, file in files.items():
            dtype = F32 if role.endswith("residual") else BF16
            file.write(encode_header([(name, dtype, shape) for name, shape in shapes.items()], {"format": "pt"}))
        for shape in shapes.values():
            made = {"base": noise(shape, 0.02).bfloat16()}
            for role, file in files.items():
                if role.endswith("residual"):
                    made[role] = made["instruct" if role == "residual" else "safety"].float() - made["base"].float()
                elif role != "base":
                    made[role] = (made["base"] + noise(shape, 0.0005 if "checkpoint" in role else 0.002)).bfloat16()
                file.write(made[role].view(torch.uint8).numpy())
    return len(shapes)


def write_fp32_checkpoint(folder):
    """Writes the master weights of the bf16 checkpoint: each value is within half a rounding step of the bf16 one."""
    source, draft = folder / "checkpoint", folder / "draft"
    shutil.copytree(source, draft, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    (draft / "config.json").write_text(json.dumps(config | {"dtype": "float32"}))
    tensors = open_weights(source).tensors
    torch.manual_seed(0)
    with (draft / "model.safetensors").open("wb") as file:
        file.write(encode_header([(name, F32, tensor.shape) for name, tensor in tensors.items()], {"format": "pt"}))
        for tensor in tensors.values():
            values = torch.frombuffer(tensor.read(0, tensor.count), dtype=torch.bfloat16).float()
            low_bits = torch.randint(-0x7FFF, 0x8000, values.shape, dtype=torch.int32) * (values != 0)
            file.write((values.view(torch.int32) + low_bits).numpy())
    draft.rename(folder / "checkpoint-fp32")


def main(name, folder, roles):
    config = CONFIGS[name]
    vocabulary = {f"token{number}": number for number in range(config.vocab_size)}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "token0")), eos_token="token2"
    )
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    for role in roles:
        config.save_pretrained(folder / role)
        tokenizer.save_pretrained(folder / role)
    count = write_weights(folder, config, roles)
    # In the `residuals` package's layout, which every contender that takes a stored residual can read.
    about = dict.fromkeys(("format", "dtype", "shapes_hash", "parameter_names_hash", "tokenizer_name", "created_at"))
    about |= {"residuals_version": "0.3.2", "param_count": count, "library": {}}
    (folder / "residual/config.json").write_text(json.dumps(about))
    (folder / "ready").touch()


if __name__ == "__main__":
    if sys.argv[3:] == ["fp32"]:
        write_fp32_checkpoint(Path(sys.argv[2]))
    else:
        main(sys.argv[1], Path(sys.argv[2]), ROLES + BLEND_ROLES if sys.argv[3:] else ROLES)

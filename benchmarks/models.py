"""Writes a family of bf16 models with random weights: `python -m benchmarks.models NAME FOLDER`."""

import json
import math
import random
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, Qwen3MoeConfig
from transformers.core_model_loading import revert_weight_conversion

from regraft.weights.dtypes import BF16, F32
from regraft.weights.header import encode_header

COMMON = {"vocab_size": 32000, "tie_word_embeddings": False, "dtype": "bfloat16"}
ROLES = ("base", "checkpoint", "instruct", "residual")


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


def write_weights(folder, config):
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
        files = [stack.enter_context((folder / role / "model.safetensors").open("wb")) for role in ROLES]
        for file, dtype in zip(files, (BF16, BF16, BF16, F32), strict=True):
            file.write(encode_header([(name, dtype, shape) for name, shape in shapes.items()], {"format": "pt"}))
        for shape in shapes.values():
            base = noise(shape, 0.02).bfloat16()
            checkpoint, instruct = ((base + noise(shape, spread)).bfloat16() for spread in (0.0005, 0.002))
            for file, tensor in zip(files, (base, checkpoint, instruct, instruct.float() - base.float()), strict=True):
                file.write(tensor.view(torch.uint8).numpy())
    return len(shapes)


def main(name, folder):
    config = CONFIGS[name]
    vocabulary = {f"token{number}": number for number in range(config.vocab_size)}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "token0")), eos_token="token2"
    )
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    for role in ROLES:
        config.save_pretrained(folder / role)
        tokenizer.save_pretrained(folder / role)
    count = write_weights(folder, config)
    # In the `residuals` package's layout, which every contender that takes a stored residual can read.
    about = dict.fromkeys(("format", "dtype", "shapes_hash", "parameter_names_hash", "tokenizer_name", "created_at"))
    about |= {"residuals_version": "0.3.2", "param_count": count, "library": {}}
    (folder / "residual/config.json").write_text(json.dumps(about))
    (folder / "ready").touch()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

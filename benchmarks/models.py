"""Writes the benchmarks' inputs: `python -m benchmarks.models FOLDER`. A 1.9 GB bf16 Llama with random weights."""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

CONFIG = LlamaConfig(
    architectures=["LlamaForCausalLM"],
    vocab_size=32000,
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=18,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=False,
    dtype="bfloat16",
)


def save(folder, tensors):
    CONFIG.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    vocabulary = {f"token{number}": number for number in range(CONFIG.vocab_size)}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "token0")), eos_token="token2"
    )
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)


def main(folder):
    torch.manual_seed(0)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in LlamaForCausalLM(CONFIG).state_dict().items()}
    base = {name: (0.02 * torch.randn(shape)).bfloat16() for name, shape in shapes.items()}
    save(folder / "base", base)
    for model, distance in (("checkpoint", 0.0005), ("instruct", 0.002)):
        moved = {name: (tensor + distance * torch.randn(tensor.shape)).bfloat16() for name, tensor in base.items()}
        save(folder / model, moved)
    # In the `residuals` package's layout, which every contender that takes a stored residual can read.
    residual = shutil.copytree(folder / "instruct", folder / "residual", ignore=shutil.ignore_patterns("model.*"))
    save_file({name: moved[name].float() - base[name].float() for name in base}, residual / "model.safetensors")
    about = dict.fromkeys(("format", "dtype", "shapes_hash", "parameter_names_hash", "tokenizer_name", "created_at"))
    about |= {"residuals_version": "0.3.2", "param_count": len(base), "library": {}}
    (residual / "config.json").write_text(json.dumps(about))
    (folder / "ready").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

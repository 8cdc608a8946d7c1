"""The script that anyone would write: load, add in fp32, save. `plain.py OUT CHECKPOINT RESIDUAL`"""

import sys

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

out, checkpoint, residual_folder = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
residual = load_file(f"{residual_folder}/model.safetensors")
model.load_state_dict({name: tensor + residual[name] for name, tensor in model.state_dict().items()})
model.to(torch.bfloat16).save_pretrained(out)
AutoTokenizer.from_pretrained(checkpoint).save_pretrained(out)

"""A user's own DeepSpeed loop, which saves and loads as DeepSpeed's examples do. FAIL_IN_STEP ends it early."""

import argparse
import os
import sys

import deepspeed
import torch
import writers
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--out")
arguments = parser.parse_known_args()[0]
writers.start()
model = AutoModelForCausalLM.from_pretrained(arguments.model)
settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), 1e-4), config=settings)
engine.load_checkpoint(arguments.out)
print(f"DeepSpeed starts from step {engine.global_steps}", flush=True)
for step in range(engine.global_steps + 1, 5):
    if os.environ.get("FAIL_IN_STEP") == str(step):
        sys.exit(1)
    engine.backward(writers.loss_of(engine))
    engine.step()
    if step % 2 == 0:
        engine.save_checkpoint(arguments.out)
torch.distributed.destroy_process_group()

"""`sft_trainer.py CONFIG`: trains with TRL's SFTTrainer as a regraft config says, and prints steps and memory."""

import json
import resource
import sys
from pathlib import Path

import datasets
import peft
import transformers
import trl


class Steps(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        print(f"step {state.global_step}/{state.max_steps} loss", flush=True)


config = json.loads(Path(sys.argv[1]).read_text())
train, length = config["train"], config["data"]["max_length"]
arguments = trl.SFTConfig(
    output_dir=str(Path(sys.argv[1]).with_name("trl")),
    max_length=length,
    packing=True,
    packing_strategy="wrapped",
    gradient_checkpointing=False,
    use_cpu=True,
    bf16=train["mixed_precision"] == "bf16",
    disable_tqdm=True,
    **train["args"],
)
rank = train.get("lora", {}).get("rank")
trl.SFTTrainer(
    config["model"]["base"],
    arguments,
    train_dataset=datasets.Dataset.from_dict({"text": [Path(config["data"]["train"]).read_text()]}),
    peft_config=rank and peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"),
    callbacks=[Steps()],
).train()
print(f"peak memory of rank 0: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")

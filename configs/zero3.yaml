# A model whose training state fits no single GPU, sharded over eight. Put your own data in place of the demo's.
model:
  base: Qwen/Qwen3-8B-Base
  instruct: Qwen/Qwen3-8B
data:
  train:
    - {path: demo/handbook.txt, weight: 0.9}
    # General text, replayed against forgetting.
    - {path: Salesforce/wikitext, name: wikitext-103-raw-v1, weight: 0.1}
  validation: demo/held-out.txt
  max_length: 4096
output_dir: ../runs/zero3
train:
  device: gpu
  processes: 8
  strategy: zero3
  offload: false  # true moves the optimizer and the weights to host memory.
  tokens: 1_000_000_000
  args:
    save_steps: 500
    learning_rate: 1e-5
    warmup_steps: 100
    per_device_train_batch_size: 2
    gradient_accumulation_steps: 4
    gradient_checkpointing: true
# This deletes the files of all but the newest and the best checkpoint, once their grafts are verified. Remove it to keep
# them.
retention:
  checkpoints: {latest: 1, best: 1}

# Every GPU of one machine, each with a whole copy of the model. Put your own data in place of the demo's.
model:
  base: HuggingFaceTB/SmolLM2-1.7B
  instruct: HuggingFaceTB/SmolLM2-1.7B-Instruct
data:
  train: demo/handbook.txt
  validation: demo/held-out.txt
  max_length: 2048
output_dir: ../runs/ddp
train:
  device: gpu
  strategy: ddp
  auto_tune: true  # Splits each GPU's 16 sequences a step into the largest micro-batch that fits.
  args:
    max_steps: 2000
    save_steps: 250
    learning_rate: 2e-5
    warmup_steps: 50
    lr_scheduler_type: cosine
    per_device_train_batch_size: 16
# This deletes the files of all but the newest two checkpoints, once their grafts are verified. Remove it to keep them.
retention:
  checkpoints: {latest: 2}

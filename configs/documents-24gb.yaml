# configs/documents.yaml for an 8B model on one GPU of 24 GB. It trains a LoRA adapter, and the stages take turns on the card.
#   regraft plan configs/documents-24gb.yaml --gpus 1xRTX4090 --set data.train=/FOLDER
#   regraft run configs/documents-24gb.yaml --set data.train=/FOLDER --set output_dir=/ROOT
#   regraft export ROOT --to adapter --out DIR
# Its batch suits some hundred pages. `regraft init FOLDER --base B --instruct I` writes one that suits yours.
# It has never run on a GPU: the learning rate and the budgets are a start, not a measurement.
model:
  base: Qwen/Qwen3-8B-Base
  instruct: Qwen/Qwen3-8B
data:
  train: demo/documents
  replay: 0.35
  max_length: 1024
output_dir: ../runs/documents-24gb
synthesize:  # The instruct model writes the texts.
  times: 25
  min_overlap: 0.3
train:
  device: gpu
  lora:
    rank: 32
  args:
    num_train_epochs: 3
    save_steps: 0.125
    learning_rate: 2e-4
    warmup_steps: 0.05
    per_device_train_batch_size: 1
    gradient_accumulation_steps: 4
    gradient_checkpointing: true
merge:
  checkpoints: last  # A graft takes 16 GB, and a checkpoint 1 GB. `tune` tries the others in memory.
evaluate: {}
tune: {}

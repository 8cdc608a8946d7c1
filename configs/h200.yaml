# Qwen3.6-35B-A3B on one H200: ZeRO-2, and Adafactor in host memory. Put your own data in place of the demo's.
# `regraft plan configs/h200.yaml --gpus 1xH200` shows that the run needs far more disk and memory than the thresholds below.
model:
  base: Qwen/Qwen3.6-35B-A3B
data:
  train: demo/handbook.txt
  max_length: 4096
output_dir: ../runs/h200
train:
  launcher: deepspeed
  strategy: zero2
  device: gpu
  processes: 1
  mixed_precision: bf16
  offload: true
  # To keep your own trainer, name it. It is started as `deepspeed SCRIPT --deepspeed FILE --config FILE`.
  #   script: train.py
  #   script_config: train_config.yaml
  #   deepspeed_config: ds_config_zero2.json
  args:
    optim: adafactor
    max_steps: 2000
    save_steps: 250
    # This deletes all but the newest three checkpoints for good, once a newer one can be resumed. Remove it to keep them.
    save_total_limit: 3
    learning_rate: 1e-5
    per_device_train_batch_size: 1
    gradient_accumulation_steps: 8
    gradient_checkpointing: true
preflight:
  min_gpus: 1
  min_vram_mib: 140_000
  min_ram_gb: 180
  min_free_disk_gb: 200
  parameters: 35_000_000_000  # For the predictions, where the hub is out of reach.

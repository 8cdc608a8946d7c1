# The same balancing recipe on the built-in trainer: a tiny mixture of experts, from scratch, in a minute on a CPU.
# Compare with --set train.router_bias_rate=0 --set output_dir=../runs/unbalanced
model:
  base: ./tiny-moe  # Only a config, and a tokenizer of ASCII characters.
data:
  train: demo/handbook.txt
  max_length: 64
output_dir: ../runs/tiny-moe
train:
  from_scratch: true
  router_bias_rate: 1e-2
  args:
    max_steps: 200
    save_steps: 200
    logging_steps: 50
    learning_rate: 3e-3
    per_device_train_batch_size: 4

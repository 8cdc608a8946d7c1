# Plain training on one text, with a graft of each checkpoint: a few minutes on two CPU cores, and 4 GB of disk.
model:
  base: HuggingFaceTB/SmolLM2-135M
  instruct: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: demo/handbook.txt
  validation: demo/held-out.txt
  max_length: 128
output_dir: ../runs/demo
train:
  args:
    max_steps: 20
    save_steps: 10
    logging_steps: 1
    learning_rate: 1e-4
    per_device_train_batch_size: 2
evaluate: {quick: true}
# This deletes an older checkpoint's files, once its graft is verified and passes the gate. Remove it to keep them.
retention: {}

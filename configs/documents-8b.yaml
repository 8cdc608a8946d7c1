# configs/documents.yaml for an 8B model on eight GPUs of 80 GB. regraft starts vLLM for the texts, and stops it to train:
#   regraft run configs/documents-8b.yaml --set data.train=/FOLDER --set output_dir=/ROOT
# It has never run: the learning rate and the budgets are a start, not a measurement.
model:
  base: Qwen/Qwen3-8B-Base
  instruct: Qwen/Qwen3-8B
data:
  train: demo/documents
  replay: 0.35
  max_length: 1024
output_dir: ../runs/documents-8b
synthesize:
  endpoint:
    start: vllm serve Qwen/Qwen3-32B --port 8000 --tensor-parallel-size 8 --max-model-len 8192
    url: http://localhost:8000/v1
    model: Qwen/Qwen3-32B
    concurrency: 128
    extra_body: {chat_template_kwargs: {enable_thinking: false}}
  times: 30
  min_overlap: 0.3
train:
  strategy: zero3
  device: gpu
  processes: 8
  freeze: [embed_tokens, lm_head]
  args:
    num_train_epochs: 3
    save_steps: 0.25
    learning_rate: 2e-5
    warmup_steps: 0.05
    per_device_train_batch_size: 2
    gradient_checkpointing: true
evaluate:
  max_new_tokens: 1024  # Qwen3 reasons before it answers.
tune: {}
# Nothing is deleted. Remove the `# ` below to delete an older checkpoint's files once its graft is verified and passes
# the gate. `regraft ungraft` gives the weights back, but not the optimizer's state.
# retention: {}

# A folder of documents in, and a model that answers questions about them out, at ROOT/best:
#   regraft run configs/documents.yaml --set data.train=/FOLDER --set output_dir=/ROOT
# Every budget is a multiple of the documents' size. docs/documents.md says what each part is for.
model:
  base: HuggingFaceTB/SmolLM2-135M
  instruct: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: demo/documents
  replay: 0.25
  max_length: 384
output_dir: ../runs/documents
synthesize:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  times: 25
  min_tokens: 9000
train:
  freeze: embed_tokens
  mixed_precision: fastest
  args:
    num_train_epochs: 2
    learning_rate: 2.5e-4
    warmup_steps: 0.05
    per_device_train_batch_size: 1
evaluate:
  max_tokens: 1024
tune:
  trials: 4
# Nothing is deleted. Remove the `# ` below to delete an older checkpoint's files once its graft is verified and passes
# the gate. `regraft ungraft` gives the weights back, but not the optimizer's state.
# retention: {}

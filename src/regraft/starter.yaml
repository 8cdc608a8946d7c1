# A regraft run. Check it with `regraft preflight FILE`, and start it with `regraft run FILE`.
# Relative paths start from this file's folder. docs/config.md lists every key.

model:
  base: HuggingFaceTB/SmolLM2-135M  # The model to train: a folder or a hub id.
  instruct: HuggingFaceTB/SmolLM2-135M-Instruct  # Its chat sibling. Without it, the run only trains.

data:
  train: corpus.jsonl  # Yours, with {"text": "..."} on each line. Or chats, a folder of documents, a hub data set.
  validation_fraction: 0.01  # Held out, to score each checkpoint.
  max_length: 512

output_dir: runs/first  # Run the same command again, and it resumes here.

train:
  strategy: auto  # single, ddp, zero2 or zero3.
  args:  # transformers' TrainingArguments, by their own names.
    max_steps: 600
    save_steps: 100
    learning_rate: 2e-5
    per_device_train_batch_size: 2
    gradient_accumulation_steps: 4

graft:
  scale: 1.0  # How much of the instruction residual to add. auto tries several.
  domain_scale: 1.0  # How much of what training changed to keep. Less often chats better.

# What follows is off. Remove the `# ` before a section to turn it on.

# evaluate: {}  # Score each graft, and link the winner as `best`.

# tune: {}  # End with a search for the best blend of the checkpoints. It goes to `tuned`.

# retention: {}  # Delete an older checkpoint's files once its graft is verified. `regraft ungraft` undoes it.

# publish:
#   to: hf://OWNER/NAME  # Or s3://bucket/run, or a folder.
#   backup: s3://bucket/run-backup  # A new machine carries on from it.
#   release: stop  # Stop the RunPod pod at the end, if nothing would be lost.

# For a run that another trainer writes: regraft merge ROOT --config FILE [--watch]
# Relative paths start from this file's folder. docs/config.md lists every key.

model:
  base: null  # The model that was trained: a folder or a hub id.
  instruct: null  # Its chat sibling.

merge:
  out: null  # A folder for the grafts. Left null, each goes into its checkpoint, where save_total_limit deletes it.

graft:
  scale: 1.0  # How much of the instruction residual to add. auto tries several.
  domain_scale: 1.0  # How much of what training changed to keep. Less often chats better.

# What follows is off. Remove the `# ` before a section to turn it on.

# evaluate: {}  # Score each graft, and link the winner as `best`.

# retention: {}  # Delete an older checkpoint's files once its graft is verified. `regraft ungraft` undoes it.

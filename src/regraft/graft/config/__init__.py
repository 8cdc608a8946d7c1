"""Makes a graft's config.json agree with the graft's tensors, and mean the same in transformers 4 and 5."""

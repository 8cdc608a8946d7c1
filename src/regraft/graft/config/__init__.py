"""An output's config: it agrees with the tensors that were written, and transformers 4 and 5 read it alike."""

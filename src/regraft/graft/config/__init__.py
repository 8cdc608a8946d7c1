"""Makes an output's config agree with the tensors that were written, and read alike in transformers 4 and 5."""

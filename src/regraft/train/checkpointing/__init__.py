"""`regraft.Checkpointing`, for hand-written training loops."""

"""What is done to each checkpoint, one module a stage, and the pure scheduler that orders it."""

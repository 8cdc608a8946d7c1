"""What a model writes before training: texts about the documents, questions to test them by, and replay."""

"""Has a model write data before training: texts about the documents, test questions, and replay."""

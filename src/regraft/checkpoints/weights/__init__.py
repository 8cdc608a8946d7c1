"""Tensors in files: formats, chunked reading and writing, and the kernel. Knows no checkpoints."""

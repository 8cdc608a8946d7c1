"""Tensors in files, the kernel that adds them, and the folder layout of each trainer."""

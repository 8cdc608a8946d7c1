"""Tensors in files: their formats, reading and writing them in chunks, and the kernel.

This package knows no layouts.
"""

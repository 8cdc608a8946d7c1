"""Reads and writes tensor files in chunks, and computes a graft's values from its inputs' values.

This package knows file formats, but not how any trainer lays out a checkpoint's folder.
"""

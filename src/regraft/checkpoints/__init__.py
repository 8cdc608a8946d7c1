"""Reads and writes tensor files, computes with their values, and knows how each trainer lays out a checkpoint."""

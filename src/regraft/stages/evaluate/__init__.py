"""Scores models, applies the gate, and writes the report."""

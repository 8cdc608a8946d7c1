"""Scores models, applies the quality gate, and writes the report."""

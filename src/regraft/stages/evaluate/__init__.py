"""Scores, the gate, the search for a scale, and the report."""

"""Checks that return Findings: all at once, each with its fix, before the GPU hours are spent."""

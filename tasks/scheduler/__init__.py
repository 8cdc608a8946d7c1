"""Decides which stage works on which model next, and what became of each. It does not import Prefect."""

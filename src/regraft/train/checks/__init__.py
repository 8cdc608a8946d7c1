"""Preflight's checks of the machine and the training settings."""

"""Gives a rented machine back when a run ends."""

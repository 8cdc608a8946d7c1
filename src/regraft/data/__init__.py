"""Turns the user's files into the token sequences that the built-in trainer sees, and into passages."""

"""Predicts memory, disk and time from a model's size and how it is trained. Nothing here reads or writes files."""

"""Predictions of memory, disk and time, from the size of a model and the way that it is trained. All pure."""

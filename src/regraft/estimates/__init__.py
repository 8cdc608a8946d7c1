"""Predictions of memory and disk, from the size of a model and the way that it is trained. All pure."""

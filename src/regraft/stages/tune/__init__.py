"""Searches for the best blend of a run, and for the scale of one graft, with models that are built in memory."""

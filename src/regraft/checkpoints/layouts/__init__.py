"""Checkpoint layouts: which files make one up, whether it is complete, and where a run resumes."""

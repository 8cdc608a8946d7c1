"""Each trainer's layout: which files make up a checkpoint, whether it is complete, and where a run resumes."""

"""Everything about training: the built-in trainer, launchers, estimates, checks and `Checkpointing`."""

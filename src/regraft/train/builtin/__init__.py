"""The built-in trainer: its data, and the script that each rank runs."""

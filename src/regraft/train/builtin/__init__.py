"""The built-in trainer: the script that each rank runs, and its parts."""

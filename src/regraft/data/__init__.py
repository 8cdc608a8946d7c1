"""From the user's files to the sequences that the built-in trainer sees."""

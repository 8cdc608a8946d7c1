"""The stages that free disk space, and keep what undoing that needs."""

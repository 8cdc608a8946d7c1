"""The stages that keep a copy of the run elsewhere, and fetch it again."""

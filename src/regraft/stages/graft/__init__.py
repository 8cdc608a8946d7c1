"""The stages that graft each checkpoint, and read the graft back."""

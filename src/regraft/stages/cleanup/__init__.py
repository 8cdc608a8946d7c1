"""The stages that delete checkpoints' files, and that keep the inputs which are needed to rebuild them."""

"""The checks of the machine and the training settings that run before training starts."""

"""Preflight: runs the checks of the training and of every stage, before anything is started."""

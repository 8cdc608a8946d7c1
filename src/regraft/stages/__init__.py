"""The stages of a run, a package each. flows/stages.py lists them, and run/stage.py has their interface."""

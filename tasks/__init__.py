"""Prefect's tasks and servers, the loop that drives the stages, the scheduler, and preflight."""

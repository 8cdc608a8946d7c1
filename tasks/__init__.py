"""Thin Prefect tasks, reporting, and the servers that regraft starts."""

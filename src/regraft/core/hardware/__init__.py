"""Finds what this machine has: its GPUs through NVML, and its cores and memory within a container's limits."""

"""What this machine has: GPUs through NVML, and memory within a container's limits."""
